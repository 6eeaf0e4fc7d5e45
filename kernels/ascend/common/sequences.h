// Flat tokens as sequences, each of which advances its slot of a state. Their bounds and slots are read here, so the
// host need not know them. `Sequences` in the launchers' sequences.py mirrors this.
#pragma once

#include "common/transfer.h"

namespace mamba2 {

struct SequencesTiling {
  int64_t count, tokens, longest;
  int64_t slot_count, idle_slot, slots_stride;
  int64_t state_dtype, state_stride, part_stride;  // between slots, and between a slot's heads or inputs
  int64_t room;                                    // of how many tokens of a speculative step the state is kept
};

// Without cu_seqlens each token is a sequence, and without slots each sequence has the slot of its own number.
// The tokens after the last sequence count as one more, which is idle.
struct Sequences {
  GM_ADDR cu_seqlens;
  GM_ADDR slots;
  GM_ADDR has_state;
  GM_ADDR num_accepted;
  const SequencesTiling& t;

  __aicore__ inline int64_t start(int64_t s) const {
    if (cu_seqlens == nullptr) return s;
    return s > t.count ? t.tokens : clamp(read_int(cu_seqlens, s), 0, t.tokens);
  }
  __aicore__ inline Range tokens(int64_t s) const { return {start(s), start(s + 1)}; }
  __aicore__ inline bool continues(int64_t s) const { return has_state == nullptr || read_int(has_state, s) != 0; }
  __aicore__ inline bool is_speculative() const { return num_accepted != nullptr; }

  // Which of the last step's tokens this one follows.
  __aicore__ inline int64_t last_accepted(int64_t s) const {
    return is_speculative() && s < t.count ? clamp(read_int(num_accepted, s) - 1, 0, t.room - 1) : 0;
  }

  // -1 for a sequence that is idle or empty. So is one that is longer than the host promised, as no buffer holds it.
  __aicore__ inline int64_t slot(int64_t s, int64_t column = 0) const {
    if (cu_seqlens != nullptr) {
      const int64_t length = tokens(s).size();
      if (s >= t.count || length <= 0 || length > t.longest) return -1;
    }
    const int64_t found = slots == nullptr ? s : read_int(slots, s * t.slots_stride + column);
    return found >= 0 && found < t.slot_count && found != t.idle_slot ? found : -1;
  }

  __aicore__ inline int64_t in_state(int64_t slot, int64_t part) const {
    return slot * t.state_stride + part * t.part_stride;
  }

  // Laid out in chunks of `length`, each sequence starts one. This leaves it enough without a sum over the others.
  __aicore__ inline int64_t first_chunk(int64_t s, int64_t length) const {
    return (start(s) + (length - 1) * s) / length;
  }

  // The sequence that has this chunk, or with chunks of 1 this token.
  __aicore__ inline int64_t holding(int64_t chunk, int64_t length = 1) const {
    if (cu_seqlens == nullptr) return chunk;
    int64_t low = 0, high = t.count;
    while (low < high) {
      const int64_t middle = (low + high + 1) >> 1;
      if (first_chunk(middle, length) <= chunk) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// For a scan that visits the chunks of such a layout in order: where a sequence begins, its state comes from its slot,
// and where it ends, the state goes back. Without `states` neither ever happens.
class SlotWalk {
 public:
  __aicore__ inline SlotWalk(const Sequences& sequences, GM_ADDR states, int64_t chunk_length)
      : sequences_(sequences), states_(states), length_(chunk_length) {}

  __aicore__ inline bool begins(int64_t chunk) {
    if (states_ == nullptr || (chunk > 0 && chunk != end_)) return false;
    const int64_t s = sequences_.holding(chunk, length_);
    end_ = s < sequences_.t.count ? sequences_.first_chunk(s + 1, length_) : -1;
    slot_ = sequences_.slot(s);
    continues_ = slot_ >= 0 && sequences_.continues(s);
    return true;
  }
  __aicore__ inline bool ends(int64_t chunk) const { return slot_ >= 0 && chunk + 1 == end_; }

  // Absent if the sequence starts afresh.
  __aicore__ inline Global source() const { return {continues_ ? states_ : nullptr, sequences_.t.state_dtype}; }
  __aicore__ inline Global target() const { return {states_, sequences_.t.state_dtype}; }
  __aicore__ inline int64_t offset(int64_t head) const { return sequences_.in_state(slot_, head); }

 private:
  Sequences sequences_;
  GM_ADDR states_;
  int64_t length_, end_ = -1, slot_ = -1;
  bool continues_ = false;
};

}  // namespace mamba2
