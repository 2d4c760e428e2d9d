#pragma once

#include "agent/memory/arena.h"
#include "agent/tensor/view.h"

namespace weightsync {

// A whole piece in an arena that ranks map, so that they can take it from there. No lock is held meanwhile,
// and it may be overwritten. So it counts only once what has landed is seen to have its fingerprint.
struct Loan {
  ConstView view;
  Bytes arena;
  bool delta = false;  // So much has changed that the whole piece counts as one.
};

}  // namespace weightsync
