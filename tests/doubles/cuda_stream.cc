// The double's streams and events. Each stream has a thread, which puts its work off until somebody asks
// after it. So code that forgets to wait finds the work undone, and not only now and then.

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>
#include <vector>

#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

// Work that nobody asks after still runs in the end.
constexpr std::chrono::milliseconds kLongestDelay(50);

// Guarded by DriverMutex. Positions count the work that was ever queued.
struct Queue {
  struct Work {
    const char* name;
    std::function<void()> run;
  };

  void Urge(uint64_t position) {
    if (position <= wanted) return;
    wanted = position;
    changed.notify_all();
  }

  void Await(uint64_t position) {
    Urge(position);
    std::unique_lock lock(DriverMutex(), std::adopt_lock);
    changed.wait(lock, [&] { return done >= position; });
    lock.release();
  }

  // Work that was queued goes on after its stream is destroyed.
  void Destroy() {
    destroyed = true;
    wanted = queued;
    changed.notify_all();
    Count("streams", -1);
  }

  void Serve() {
    std::unique_lock lock(DriverMutex());
    while (true) {
      changed.wait(lock, [&] { return !work.empty() || destroyed; });
      if (work.empty()) return;
      if (!changed.wait_for(lock, kLongestDelay, [&] { return done < wanted; })) wanted = queued;
      Work next = std::move(work.front());
      work.pop_front();
      lock.unlock();
      Perform(next);
      next = {};
      lock.lock();
      ++done;
      changed.notify_all();
    }
  }

  void Perform(const Work& next) const {
    try {
      if (context->error == CUDA_SUCCESS) next.run();
    } catch (const Refusal& refusal) {
      Report("cuda", next.name, refusal);
      context->error = static_cast<CUresult>(refusal.result);
    }
  }

  Context* context = nullptr;
  std::deque<Work> work;
  uint64_t queued = 0;
  uint64_t wanted = 0;
  uint64_t done = 0;
  bool destroyed = false;
  std::condition_variable changed;
};

struct Event {
  const Context* context;
  std::shared_ptr<Queue> queue;  // Null until it is recorded.
  uint64_t position = 0;
};

Handles<CUstream, Queue>& Queues() { return Lasting<Handles<CUstream, Queue>>(); }
Handles<CUevent, Event>& Events() { return Lasting<Handles<CUevent, Event>>(); }

std::shared_ptr<Queue> QueueOf(CUstream stream) {
  return Queues().Find(stream, CUDA_ERROR_INVALID_HANDLE, "there is no such stream");
}

std::shared_ptr<Event> EventOf(CUevent event) {
  return Events().Find(event, CUDA_ERROR_INVALID_HANDLE, "there is no such event");
}

}  // namespace

Context& OwnerOf(CUstream stream) { return *QueueOf(stream)->context; }

void Enqueue(CUstream stream, const char* name, std::function<void()> work) {
  const std::shared_ptr<Queue> queue = QueueOf(stream);
  if (queue->work.empty()) queue->changed.notify_all();
  queue->work.push_back({name, std::move(work)});
  ++queue->queued;
}

void EnqueueHere(CUstream stream, const char* name, std::function<void()> work) {
  Require(&CurrentContext() == &OwnerOf(stream), CUDA_ERROR_INVALID_HANDLE,
          "the stream is not the current context's");
  Enqueue(stream, name, std::move(work));
}

void DropStreams(const Context& context) {
  std::erase_if(Events().live, [&](const auto& entry) { return entry.second->context == &context; });
  std::erase_if(Queues().live, [&](const auto& entry) {
    if (entry.second->context == &context) entry.second->Destroy();
    return entry.second->destroyed;
  });
}

extern "C" {

CUresult cuStreamCreate(CUstream* phStream, unsigned int Flags) {
  return Call(__func__, [&] {
    Require(Flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "there are no such flags");
    const auto queue = std::make_shared<Queue>();
    queue->context = &CurrentContext();
    std::thread([queue] { queue->Serve(); }).detach();
    *phStream = Queues().Add(queue);
    Count("streams", 1);
  });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return Call(__func__, [&] {
    QueueOf(hStream)->Destroy();
    Queues().live.erase(hStream);
  });
}

// An error means that nothing more will run, so an injected one also waits until the stream is idle.
CUresult cuStreamQuery(CUstream hStream) {
  bool idle = false;
  const CUresult result = CallWithoutFault(__func__, [&] {
    const std::shared_ptr<Queue> queue = QueueOf(hStream);
    queue->Urge(queue->queued);
    idle = queue->done == queue->queued;
    if (idle && queue->context->error != CUDA_SUCCESS) throw Refusal{queue->context->error};
  });
  if (result != CUDA_SUCCESS) return result;
  return idle ? Call(__func__, [] {}) : CUDA_ERROR_NOT_READY;
}

// As in cuStreamQuery, an injected error comes after the wait.
CUresult cuStreamSynchronize(CUstream hStream) {
  const CUresult result = CallWithoutFault(__func__, [&] {
    const std::shared_ptr<Queue> queue = QueueOf(hStream);
    Count("host_waits", 1);
    queue->Await(queue->queued);
    if (queue->context->error != CUDA_SUCCESS) throw Refusal{queue->context->error};
  });
  return result != CUDA_SUCCESS ? result : Call(__func__, [] {});
}

CUresult cuCtxSynchronize() {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    Count("host_waits", 1);
    Count("context_waits", 1);
    std::vector<Event> ends;
    for (const auto& [handle, queue] : Queues().live) {
      if (queue->context == &context) ends.push_back({&context, queue, queue->queued});
    }
    for (const Event& end : ends) end.queue->Await(end.position);
    CurrentContext();
  });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned int Flags) {
  return Call(__func__, [&] {
    Require((Flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) == 0, CUDA_ERROR_INVALID_VALUE,
            "the double does not know these flags");
    *phEvent = Events().Add(std::make_shared<Event>(Event{&CurrentContext()}));
  });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return Call(__func__, [&] {
    EventOf(hEvent);
    Events().live.erase(hEvent);
  });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return Call(__func__, [&] {
    const std::shared_ptr<Event> event = EventOf(hEvent);
    // The double queues nothing on the current context's default stream, so an event there is complete.
    const std::shared_ptr<Queue> queue = hStream == nullptr ? nullptr : QueueOf(hStream);
    Require(event->context == (queue == nullptr ? &CurrentContext() : queue->context),
            CUDA_ERROR_INVALID_HANDLE, "the event and the stream are of different contexts");
    *event = {event->context, queue, queue == nullptr ? 0 : queue->queued};
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags) {
  return Call(__func__, [&] {
    Require(Flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_INVALID_VALUE, "the stream is not being captured");
    Enqueue(hStream, "cuStreamWaitEvent", [event = *EventOf(hEvent)] {
      const std::lock_guard lock(DriverMutex());
      if (event.queue != nullptr) event.queue->Await(event.position);
    });
  });
}

}  // extern "C"
}  // namespace cuda_double
