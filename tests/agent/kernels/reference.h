#pragma once

#include <cstdint>
#include <vector>

#include "agent/kernels/kernels.h"

// The kernels' definitions, one element at a time.
namespace weightsync::reference {

// The bits of the element at row-major `position`, zero-extended.
uint64_t Get(const ConstView& view, int64_t position);
// Keeps as many low bits as the element has.
void Set(const View& view, int64_t position, uint64_t bits);
std::vector<uint64_t> Elements(const ConstView& view);

uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt);
// The vectors hold exactly `count` entries.
kernels::Changes Diff(const ConstView& now, const ConstView& base);

// Compares only the entries that hold.
bool SameChanges(const kernels::Changes& a, const kernels::Changes& b);

}  // namespace weightsync::reference
