// Shares out the chunks of a batch's sequences, for each head. Every sequence starts a new chunk.
#pragma once

#include "sequences.h"

namespace mindspeed_ops {

struct Chunk {
    int64_t sequence;
    int64_t head;
    int64_t token;
    // It is zero only in an empty sequence.
    uint32_t rows;
    bool first;
    bool last;
};

struct ChunkOrder {
    enum Kind {
        // A task is one chunk of `together` adjacent heads, which it takes `atOnce` at a time.
        kAny,
        // A task is one head of a whole sequence. The heads from `firstBackward` on go from its end to its start.
        kInSequence,
    };

    Kind kind;
    uint32_t size;
    int64_t heads;
    int64_t together = 1;
    int64_t atOnce = 1;
    int64_t firstBackward = 0;
    bool withEmpty = false;
};

// The chunks of every `workers`-th task.
class ChunkWalk {
public:
    __aicore__ __inline__ ChunkWalk() {}

    __aicore__ __inline__ ChunkWalk(GM_ADDR offsets, const SequenceLayout& layout, const ChunkOrder& order,
                                    int64_t worker, int64_t workers)
        : sequences_(offsets, layout, {0, layout.tokens}, order.withEmpty),
          order_(order),
          workers_(workers),
          task_(worker) {
        Seek();
    }

    __aicore__ __inline__ bool Done() const { return sequences_.Done(); }

    __aicore__ __inline__ Chunk Current() const {
        const bool any = order_.kind == ChunkOrder::kAny;
        const int64_t groups = order_.heads / order_.together;
        const int64_t index = any ? task_ / groups : task_ < order_.firstBackward ? step_ : Steps() - 1 - step_;
        const Range tokens = sequences_.Tokens();
        const int64_t token = tokens.begin + index * order_.size;
        const int64_t left = tokens.end - token;
        return {sequences_.Index(),
                any ? task_ % groups * order_.together + step_ * order_.atOnce : task_,
                token,
                static_cast<uint32_t>(Least<int64_t>(order_.size, left)),
                index == 0,
                left <= order_.size};
    }

    __aicore__ __inline__ void Advance() {
        if (++step_ < Steps()) return;
        step_ = 0;
        task_ += workers_;
        Seek();
    }

private:
    __aicore__ __inline__ int64_t Chunks() const {
        return (sequences_.Tokens().Size() + order_.size - 1) / order_.size;
    }

    __aicore__ __inline__ int64_t Steps() const {
        return order_.kind == ChunkOrder::kAny ? CeilDiv(order_.together, order_.atOnce)
                                               : Greatest<int64_t>(Chunks(), 1);
    }

    __aicore__ __inline__ int64_t Tasks() const {
        if (order_.kind == ChunkOrder::kAny) return Chunks() * (order_.heads / order_.together);
        return Chunks() > 0 || order_.withEmpty ? order_.heads : 0;
    }

    __aicore__ __inline__ void Seek() {
        for (; !Done() && task_ >= Tasks(); sequences_.Advance()) task_ -= Tasks();
    }

    SequenceWalk sequences_;
    ChunkOrder order_;
    int64_t workers_;
    // Counted from the first of the current sequence.
    int64_t task_;
    int64_t step_ = 0;
};

}  // namespace mindspeed_ops
