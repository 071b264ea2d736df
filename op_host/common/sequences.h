// Reading a call's sequences.
#pragma once

#include "id_list.h"

namespace mindspeed_ops {

// A batch of sequences of one length, or those that the input `cuSeqlens` packs into it.
inline SequenceLayout SequencesOf(const gert::TilingContext* context, size_t cuSeqlens, int64_t batch, int64_t length) {
    const int64_t bytes = IdBytes(context, cuSeqlens);
    return {bytes > 0 ? InputShape(context, cuSeqlens).GetShapeSize() - 1 : batch, batch * length, length, bytes};
}

inline bool CoversTokens(const SequenceLayout& sequences) {
    return sequences.count > 0 || sequences.tokens == 0;
}

}  // namespace mindspeed_ops
