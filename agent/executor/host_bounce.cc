#include "agent/executor/host_bounce.h"

#include <algorithm>

#include "agent/executor/box_copy.h"

namespace weightsync::executor {

void HostBounce::Begin(Task& task, Executor& window, const Memory& list) {
  if (buffer_ == nullptr) {
    buffer_ = std::make_unique<Buffer>();
    memory_ = {.data = buffer_->bytes, .bytes = sizeof(Buffer), .writable = true};
  }
  window_copy_ = task;
  window_copy_.op = task.op == list::Op::kRead ? list::Op::kWrite : list::Op::kRead;
  window_copy_.box = task.data;
  std::copy_n(task.data_strides, task.axes, window_copy_.box_strides);
  window_copy_.box_type = task.type;
  window_copy_.box_width = task.width;
  window_copy_.keyed = false;
  window_copy_.screen_width = window_copy_.wave = 0;
  for (Task* const each : {&task, &window_copy_}) {
    each->memory = &memory_;
    each->data = memory_.data;
    DenseStrides(task, each->data_strides);
  }
  if (window_copy_.op == list::Op::kRead) window.Run({&window_copy_, 1}, list);
}

void HostBounce::End(Executor& window, const Memory& list) {
  if (window_copy_.op == list::Op::kWrite) window.Run({&window_copy_, 1}, list);
}

}  // namespace weightsync::executor
