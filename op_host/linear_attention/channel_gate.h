// KDA's gate, which its own kernels and the recurrent form both apply.
#pragma once

#include "../../op_kernel/linear_attention/gates/tiling.h"
#include "../common/tiling.h"

namespace mindspeed_ops {

// dt_bias is the input after A_log, and the bound the attribute after the form.
inline ChannelGateLayout ChannelGateOf(const gert::TilingContext* context, size_t aLogInput, size_t formAttribute) {
    return {static_cast<GateForm>(*context->GetAttrs()->GetInt(formAttribute)),
            *context->GetAttrs()->GetFloat(formAttribute + 1), InputType(context, aLogInput),
            InputType(context, aLogInput + 1)};
}

}  // namespace mindspeed_ops
