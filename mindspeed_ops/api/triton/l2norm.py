from ...ops.norm.norms import l2norm, l2norm_bwd, l2norm_fwd

__all__ = ["l2norm", "l2norm_bwd", "l2norm_fwd"]
