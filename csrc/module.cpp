// The extension's functions that are not operators. Each file in ops/ registers its own operators.
#include <pybind11/pybind11.h>

#include "device.h"
#include "direct.h"
#include "op_api.h"

PYBIND11_MODULE(mindspeed_ops_C, module) {
    using namespace mindspeed_ops;
    module.def("bind_op_api", &op_api::Bind);
    module.def("bind_bundled", &op_api::BindBundled);
    module.def("cap_cube_cores", [](int64_t cores) { cubeCoreCap = cores; });
    module.def("core_counts", [](int index) {
        const device::Cores cores = device::CoresOf(static_cast<c10::DeviceIndex>(index));
        return std::pair(cores.cube, cores.vector);
    });
}
