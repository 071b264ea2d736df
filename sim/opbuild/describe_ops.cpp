// Linked with op_host/, this prints every OpDef as JSON for generate.py.
#include <fstream>
#include <iostream>
#include <string>

#include "register/op_def_registry.h"

namespace {

using namespace mindspeed_sim;

std::string Json(const std::string& identifier) {
    return '"' + identifier + '"';
}

std::string Json(int value) {
    return std::to_string(value);
}

std::string Json(const TensorSpec& tensor);
std::string Json(const AttributeSpec& attribute);

template <typename Items>
std::string JsonList(const Items& items) {
    std::string text;
    for (const auto& item : items) text += (text.empty() ? "" : ", ") + Json(item);
    return "[" + text + "]";
}

std::string Json(const TensorSpec& tensor) {
    return R"({"name": )" + Json(tensor.name) + R"(, "optional": )" + (tensor.optional ? "true" : "false") +
           R"(, "types": )" + JsonList(tensor.types) + R"(, "formats": )" + JsonList(tensor.formats) +
           R"(, "binary_types": )" + JsonList(tensor.binaryTypes.empty() ? tensor.types : tensor.binaryTypes) + "}";
}

std::string Json(const AttributeSpec& attribute) {
    return R"({"name": )" + Json(attribute.name) + R"(, "type": )" + Json(attribute.type) + "}";
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 2) {
        std::cerr << "usage: describe_ops OUTPUT.json\n";
        return 2;
    }
    std::ofstream out(argv[1]);
    const char* separator = "";
    out << "[";
    for (const auto& [type, spec] : OpRegistry()) {
        if (spec.inferShape == nullptr || spec.tiling == nullptr || spec.computeUnits.empty()) {
            std::cerr << type << " needs SetInferShape, SetTiling and AddConfig in its OpDef\n";
            return 1;
        }
        out << separator << R"({"type": )" << Json(type) << R"(, "inputs": )" << JsonList(spec.inputs)
            << R"(, "attributes": )" << JsonList(spec.attributes) << R"(, "outputs": )" << JsonList(spec.outputs)
            << "}";
        separator = ",\n";
    }
    out << "]\n";
    return out.flush() ? 0 : 1;
}
