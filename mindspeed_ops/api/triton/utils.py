from ...utils import (
    autocast_custom_bwd,
    autocast_custom_fwd,
    get_aicore_num,
    get_available_device,
    get_vector_num,
    input_guard,
    prepare_chunk_indices,
)

__all__ = [
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "get_aicore_num",
    "get_available_device",
    "get_vector_num",
    "input_guard",
    "prepare_chunk_indices",
]
