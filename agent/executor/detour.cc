#include "agent/executor/detour.h"

#include <algorithm>

#include "agent/executor/box_copy.h"

namespace weightsync::executor {

void Detour::Begin(Task& task, Executor& window, const Memory& list) {
  if (buffer_ == nullptr) {
    buffer_ = std::make_unique<Buffer>();
    memory_ = {.data = buffer_->bytes, .bytes = sizeof(Buffer), .writable = true};
  }
  crossing_ = task;
  crossing_.op = task.op == list::Op::kRead ? list::Op::kWrite : list::Op::kRead;
  crossing_.box = task.data;
  std::copy_n(task.data_strides, task.axes, crossing_.box_strides);
  crossing_.box_type = task.type;
  crossing_.box_width = task.width;
  crossing_.keyed = false;
  crossing_.screen_width = crossing_.wave = 0;
  for (Task* const each : {&task, &crossing_}) {
    each->memory = &memory_;
    each->data = memory_.data;
    DenseStrides(task, each->data_strides);
  }
  if (crossing_.op == list::Op::kRead) window.Run({&crossing_, 1}, list);
}

void Detour::End(Executor& window, const Memory& list) {
  if (crossing_.op == list::Op::kWrite) window.Run({&crossing_, 1}, list);
}

}  // namespace weightsync::executor
