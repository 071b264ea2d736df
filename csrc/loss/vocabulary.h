// A vocabulary that the ranks of a process group hold in equal, consecutive shares, and the collectives over it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>

#include "operator.h"

namespace mindspeed_ops::loss {

using GroupName = std::optional<std::string_view>;

struct Share {
    GroupName group;
    int64_t rank;
    int64_t ranks;
};

class Vocabulary {
public:
    // `classes` are this rank's.
    Vocabulary(const char* op, int64_t classes, int64_t rank, int64_t ranks, GroupName group = {})
        : first(rank * classes), all(ranks * classes), op_(op), classes_(classes), ranks_(ranks), group_(group) {
        TORCH_CHECK_VALUE(rank >= 0 && rank < ranks, op, ": rank must be from 0 to ", ranks - 1, ", got ", rank);
    }

    bool IsSharded() const { return ranks_ > 1; }

    // These two check CPU tensors only, since elsewhere they would wait for the device. The ranks raise together.
    void CheckShares(const Tensor& like, int64_t count, const char* counted) const {
        if (!IsSharded() || !like.is_cpu()) return;
        const std::vector<int64_t> sizes = EntriesOf(Gather(at::tensor({classes_, count}, at::kLong)));
        for (size_t i = 0; i < sizes.size(); ++i) {
            TORCH_CHECK_VALUE(sizes[i] == sizes[i % 2], op_, ": every rank of process_group must have as many ",
                              i % 2 == 0 ? "classes" : counted, ", got ", sizes[i % 2], " on rank 0 and ", sizes[i],
                              " on rank ", i / 2);
        }
    }

    void Check(const Tensor& labels, int64_t ignoreIndex) const {
        CheckShares(labels, labels.numel(), "labels");
        for (const int64_t label : EntriesOf(labels)) {
            TORCH_CHECK_VALUE(label == ignoreIndex || (label >= 0 && label < all), op_, ": labels must be from 0 to ",
                              all - 1, " or the ignore_index ", ignoreIndex, ", got ", label);
        }
    }

    // Every rank's tensor, one after another along the first dimension.
    Tensor Gather(const Tensor& own) const { return Run("_c10d_functional::all_gather_into_tensor", own, ranks_); }

    void SumInPlace(const Tensor& own) const {
        if (IsSharded() && own.numel() > 0) Run("_c10d_functional::all_reduce_", own, "sum");
    }

    const int64_t first;
    const int64_t all;

private:
    // Through the dispatcher, so that the binding links to nothing of torch.distributed. On a device, the wait is the
    // stream's and not the host's.
    Tensor Run(const char* collective, const Tensor& own, const c10::IValue& option) const {
        TORCH_CHECK_VALUE(group_, op_, ": ", ranks_, " ranks need the name of their group, got None");
        torch::jit::Stack stack{own, option, std::string(*group_)};
        for (const char* name : {collective, "_c10d_functional::wait_tensor"}) {
            c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
        }
        return stack[0].toTensor();
    }

    const char* op_;
    int64_t classes_;
    int64_t ranks_;
    GroupName group_;
};

}  // namespace mindspeed_ops::loss
