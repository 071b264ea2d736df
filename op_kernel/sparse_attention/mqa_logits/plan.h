// What the binding tells the kernel of the MQA logits, and the function that launches it.
#pragma once

#include "../../common/cube/region.h"
#include "../../common/fp8_layout.h"
#include "../../common/layout.h"

namespace mindspeed_ops {

// A product has the heads of as many queries as fit its rows, and a step's keys as its columns.
constexpr uint32_t kMqaProductRows = 128;
constexpr uint32_t kMqaStepKeys = 2 * kFp8Block;
constexpr uint32_t kMqaMostDim = 256;
// A task has up to this many queries, heads in all, and keys.
constexpr uint32_t kMqaTaskQueries = 16;
constexpr uint32_t kMqaTaskHeads = 1024;
constexpr uint32_t kMqaTaskKeys = 8 * kMqaStepKeys;
constexpr uint32_t kMqaPageKeys = 64;
// The slots of each ring. The vector cores decode one step fewer ahead of the scores that they sum.
constexpr uint32_t kMqaSlots = 3;

struct MqaIndices {
    uint64_t address;
    // This is the size of one entry. Zero if the tensor is absent.
    int64_t bytes;
};

struct MqaLogitsPlan {
    // [queryCount, heads, dim].
    uint64_t q;
    // [keyCount, dim] and [keyCount]. With a table, each is its place in the first page.
    uint64_t keys;
    uint64_t keyScales;
    uint64_t weights;
    // [queryCount, width].
    uint64_t logits;
    // Without starts, every query sees from the first key on.
    MqaIndices starts;
    MqaIndices ends;
    // The pages of each task's queries.
    MqaIndices table;
    int64_t queryCount;
    int64_t keyCount;
    int64_t width;
    int64_t pageCount;
    int64_t pageBytes;
    // An entry of `ends` serves this many queries. It is the last one's, and each of the others sees one key fewer.
    int64_t queriesPerEnd;
    uint32_t taskQueries;
    uint32_t heads;
    uint32_t dim;
    FloatType weightType;
    // This tells whether a row of logits begins with the first key that its query sees.
    bool compressed;
    Region decodedQueries;
    Region decodedKeys;
    Region scores;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_mqa_logits(
    const mindspeed_ops::MqaLogitsPlan* plan, uint32_t blocks, void* stream);
