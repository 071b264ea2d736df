// The extension's functions that are not operators. Each family's files register their own operators.
#include "module.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "call_counts.h"
#include "direct.h"

namespace mindspeed_ops {
namespace {

using RuleFields =
    std::tuple<std::string, std::string, std::vector<SizeFormula>, std::optional<std::vector<SizeFormula>>,
               std::vector<std::string>, std::optional<std::string>, bool, bool>;

// Registers a kernel with its family's table, and returns its limits.
std::vector<Limit> Declare(const std::string& name, std::vector<std::string> sizeNames,
                           const std::vector<RuleFields>& rows) {
    Kernel& kernel = Kernels().at(name);
    std::vector<TensorRule> table;
    for (const RuleFields& row : rows)
        table.push_back(std::apply([](auto... fields) { return TensorRule{fields...}; }, row));
    // Operators share kernels, and a reload declares them all again.
    if (!kernel.handle) Register(kernel, Rules(kernel.schema, std::move(sizeNames), table));
    return kernel.limits;
}

}  // namespace

void HandleSignals() {
    // Only the main thread runs handlers, so no other need wait for the GIL.
    if (syscall(SYS_gettid) != getpid()) return;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

}  // namespace mindspeed_ops

PYBIND11_MODULE(mindspeed_ops_C, module) {
    using namespace mindspeed_ops;
    module.def("bind_op_api", &op_api::Bind);
    module.def("bind_bundled", &op_api::BindBundled);
    module.def("advise_on_failure", [](const std::string& advice) { op_api::Advice() = advice; });
    module.def("has_kernel", [](const std::string& name) { return Kernels().count(name) != 0; });
    module.def("declare", &Declare);
    module.def("call_counts", [] { return std::map<std::string, int64_t>(CallCounts().begin(), CallCounts().end()); });
    module.def("cap_cube_cores", [](int64_t cores) { cubeCoreCap = cores; });
    module.def("core_counts", [](int index) {
        const device::Cores cores = device::CoresOf(static_cast<c10::DeviceIndex>(index));
        return std::pair(cores.cube, cores.vector);
    });
}
