// The first half of a stable sort of the slots by expert. Each vector core sorts its chunks of the slots, and leaves
//
//   places[s] = how many of the chunk's slots come before slot s,    below[e] = how many of them have an id below e
//
// MindspeedTokenPermute adds these up over the chunks. A slot with no expert has the key kNoExpert, and comes last.
// A pass of the radix sort takes one digit of that key in its place.
#include "chunks.h"

namespace mindspeed_ops {

class SlotSort {
public:
    // Sort32 needs its operands on 256 bytes, so they come first.
    __aicore__ __inline__ SlotSort(AscendC::TPipe& pipe, const SlotSortTiling& plan, GM_ADDR ids, GM_ADDR chunks)
        : plan_(plan),
          chunks_{plan.layout, chunks},
          ids_(ids),
          pitch_(plan.layout.pitch),
          room_(chunks_.FieldFloats()),
          entries_(AllocateFloats(pipe, 2 * room_)),
          spare_(AllocateFloats(pipe, 2 * room_)),
          keys_(AllocateFloats(pipe, room_)),
          labels_(AllocateFloats(pipe, room_)),
          naturals_(AllocateFloats(pipe, room_)),
          bounds_(AllocateFloats(pipe, room_)),
          pairs_(AllocateFloats(pipe, room_).ReinterpretCast<int32_t>()),
          hasExpert_(AllocateBits(pipe, room_)),
          io_(pipe) {}

    __aicore__ __inline__ void Process(GM_ADDR gate, GM_ADDR unbinned) {
        if (plan_.digit != kWholeKey && !AnyUnbinned(io_, gate, plan_.layout.chunks)) return;
        FillTables();
        const Range own = CoreSlice(plan_.layout.chunks);
        for (int64_t chunk = own.begin; chunk < own.end; ++chunk) {
            LoadKeys(chunks_.SlotsOf(chunk));
            Save(chunk, kSlotKeys, keys_);
            SortAscending(keys_);
            Save(chunk, kSortedKeys, keys_);
            CountBelow(entries_, bounds_, chunks_.Bins(), keys_, pitch_, spare_, spare_[room_]);
            Save(chunk, kKeysBelow, entries_);
            const uint32_t past = chunks_.Bins() - 3;
            AscendC::Duplicate(spare_, entries_.GetValue(past + 1) - entries_.GetValue(past), kBlockFloats);
            io_.Write({unbinned, 0, kFloat32}, spare_, RowPart(0, chunk, 1));
            // The A2 has no scatter, and sorting a permutation also inverts it.
            CopyFloats(keys_, labels_, pitch_);
            SortAscending(keys_);
            Save(chunk, kSlotPlaces, labels_);
        }
    }

private:
    __aicore__ __inline__ void FillTables() {
        FillSteps(pairs_, 1, room_);
        FromIntegers(naturals_, pairs_.ReinterpretCast<float>(), room_);
        AscendC::Muls(pairs_, pairs_, int32_t{kEntryBytes}, room_);
        CopyFloats(bounds_, naturals_, room_);
        bounds_.SetValue(chunks_.Bins() - 2, static_cast<float>(kNoExpert));
        bounds_.SetValue(chunks_.Bins() - 1, kPastAllKeys);
    }

    __aicore__ __inline__ void LoadKeys(const Range& slots) {
        const int32_t count = slots.Size(), words = plan_.idBytes / sizeof(float);
        AscendC::Duplicate(keys_, kPastAllKeys, room_);
        if (count == 0) return;
        // Integers stream as floats do, bit for bit.
        io_.Read(entries_, {ids_, 0, kFloat32}, RowPart(0, slots.begin * words, count * words));
        if (words == 1) {
            FromIntegers(keys_, entries_, count);
        } else {
            AscendC::Cast(keys_, entries_.ReinterpretCast<int64_t>(), AscendC::RoundMode::CAST_RINT, count);
        }
        Where(hasExpert_, keys_, AscendC::CMPMODE::GE, 0.0f, count);
        KeepOr(keys_, hasExpert_, static_cast<float>(kNoExpert), count);
        Where(hasExpert_, keys_, AscendC::CMPMODE::LT, plan_.idEnd, count);
        KeepOr(keys_, hasExpert_, static_cast<float>(kNoExpert), count);
        if (plan_.digit != kWholeKey) KeepDigit(count);
    }

    __aicore__ __inline__ void KeepDigit(int32_t count) {
        const Integers digits = ToIntegers(spare_, keys_, count), above = entries_.ReinterpretCast<int32_t>();
        AscendC::ShiftRight(digits, digits, plan_.digit * kDigitBits, count);
        AscendC::ShiftRight(above, digits, kDigitBits, count);
        AscendC::Muls(above, above, int32_t{1} << kDigitBits, count);
        AscendC::Sub(digits, digits, above, count);
        FromIntegers(keys_, spare_, count);
    }

    // This sorts in place. labels_ is left holding where each value came from.
    __aicore__ __inline__ void SortAscending(const Floats& values) {
        AscendC::Muls(values, values, -1.0f, pitch_);
        Floats sorted = entries_, other = spare_;
        SortRuns(sorted, values, naturals_, pitch_);
        for (uint32_t lists = pitch_ / kSortLength; lists > 1;) {
            lists /= MergeWays(lists);
            Merge(other, sorted, pitch_ / lists, lists);
            const Floats merged = other;
            other = sorted;
            sorted = merged;
        }
        Pick(labels_, sorted, pairs_, kLabelField, pitch_);
        Pick(values, sorted, pairs_, kScoreField, pitch_);
        AscendC::Muls(values, values, -1.0f, pitch_);
    }

    __aicore__ __inline__ void Save(int64_t chunk, ChunkField field, const Floats& values) {
        io_.Write(chunks_.Rows(), values, chunks_.Field(chunk, field));
    }

    const SlotSortTiling& plan_;
    const Chunks chunks_;
    GM_ADDR ids_;
    const uint32_t pitch_, room_;
    const Floats entries_, spare_, keys_, labels_;
    // 0, 1, 2 and so on; the bins' lower ends; and the offsets of 8-byte pairs.
    const Floats naturals_, bounds_;
    const Integers pairs_;
    const Bits hasExpert_;
    TileIo io_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_slot_sort(GM_ADDR ids, GM_ADDR gate, GM_ADDR chunks, GM_ADDR unbinned,
                                                          GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SlotSortTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::SlotSort kernel(pipe, plan, ids, chunks);
    kernel.Process(gate, unbinned);
}
