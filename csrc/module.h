// What a binding needs of Python itself.
#pragma once

namespace mindspeed_ops {

// Runs Python's signal handlers between the parts of a long call, and passes on what one raises.
void HandleSignals();

}  // namespace mindspeed_ops
