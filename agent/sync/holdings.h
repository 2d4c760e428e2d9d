#pragma once

#include "agent/store/frame_log.h"
#include "agent/store/journal.h"
#include "agent/store/store.h"
#include "agent/sync/link_gauge.h"

namespace weightsync {

// What a trainer's node holds of a sync. Source writes it, and Origin serves it.
struct Holdings {
  Holdings(const Account& account, int threads, int64_t link_rate)
      : store(account), deltas(account, "the trainer's deltas"), link(threads, link_rate) {}

  Store store;
  FrameLog deltas;
  Journal journal;
  LinkGauge link;
};

}  // namespace weightsync
