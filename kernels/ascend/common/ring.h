// Hands a few buffers round between two pipes. A TQue does the same, but searches for a buffer and an event id each
// time.
#pragma once

#include "common/work.h"

namespace mamba2 {

// `filled` runs from the pipe that writes a slot to the one that reads it, and `freed` back.
template <AscendC::HardEvent filled, AscendC::HardEvent freed>
class Ring {
 public:
  // Each slot has an id of either event. They are consecutive, since a new id is the lowest free one.
  __aicore__ inline explicit Ring(int32_t slots) : slots_(slots) {
    for (int32_t slot = 0; slot < slots; ++slot) {
      first_filled_ = GetTPipePtr()->template AllocEventID<filled>() - slot;
      first_freed_ = GetTPipePtr()->template AllocEventID<freed>() - slot;
      release();
    }
  }
  Ring(const Ring&) = delete;
  // A flag that is left set would disturb later kernels.
  __aicore__ inline ~Ring() {
    for (int32_t slot = 0; slot < slots_; ++slot) AscendC::WaitFlag<freed>(first_freed_ + slot);
  }

  // The slot to fill next, once its last reader is done.
  __aicore__ inline int32_t acquire() const { return acquire(slot_); }
  __aicore__ inline void hand_over() const { hand_over(slot_); }
  __aicore__ inline void release() {
    AscendC::SetFlag<freed>(first_freed_ + slot_);
    slot_ = after(slot_);
  }

  // For a caller that fills a later slot before it releases the oldest.
  __aicore__ inline int32_t acquire(int32_t slot) const {
    AscendC::WaitFlag<freed>(first_freed_ + slot);
    return slot;
  }
  __aicore__ inline void hand_over(int32_t slot) const {
    AscendC::SetFlag<filled>(first_filled_ + slot);
    AscendC::WaitFlag<filled>(first_filled_ + slot);
  }
  __aicore__ inline int32_t oldest() const { return slot_; }
  __aicore__ inline int32_t after(int32_t slot) const { return slot + 1 == slots_ ? 0 : slot + 1; }

 private:
  int32_t slots_, slot_ = 0, first_filled_ = 0, first_freed_ = 0;
};

// A buffer of `count` elements, of which a kernel may have 64.
template <AscendC::TPosition position, class T>
__aicore__ inline AscendC::LocalTensor<T> allocate_at(int64_t count) {
  AscendC::TBuf<position> buffer;
  GetTPipePtr()->InitBuffer(buffer, static_cast<uint32_t>(count * sizeof(T)));
  return buffer.template Get<T>();
}

}  // namespace mamba2
