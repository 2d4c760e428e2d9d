#pragma once

#include <cstdint>

#include "common/protocol_version.h"

namespace weightsync {

inline constexpr char kRelease[] = WEIGHTSYNC_RELEASE;
// Of the token with which a rank proves its pod.
inline constexpr char kTokenAudience[] = "weightsync";

// The limits on what a client or peer may send. docs/reference.md lists them.
inline constexpr int64_t kMaxMessageBytes = int64_t{256} << 20;
// What a client's message may hold beside its layout.
inline constexpr int64_t kMaxTextBytes = int64_t{16} << 20;
// Between agents, a layout or a plan of the largest size travels with such text.
inline constexpr int64_t kMaxPeerMessageBytes = kMaxMessageBytes + 4 * kMaxTextBytes;
inline constexpr int kMaxShards = 1 << 20;
inline constexpr int kMaxTensors = 1 << 20;
// They must also fit one message.
inline constexpr int64_t kMaxRankPieces = int64_t{1} << 23;
inline constexpr int64_t kMaxReplicaPieces = int64_t{1} << 28;
inline constexpr int kMaxAxes = 8;
inline constexpr int kMaxTensorName = 1024;
inline constexpr int kMaxName = 253;
// Room for a namespace, a slash and a resource's name.
inline constexpr int kMaxSyncName = 63 + 1 + kMaxName;
inline constexpr int64_t kMaxHelloBytes = 64 << 10;
inline constexpr int kMaxWorldSize = 1 << 16;
inline constexpr int kMaxConnections = 1024;
inline constexpr uint64_t kMaxVersion = uint64_t{1} << 62;
// The last axis has 2^31 distinct fingerprint keys.
inline constexpr int64_t kMaxAxisLength = int64_t{1} << 31;
inline constexpr int64_t kMaxRankBytes = int64_t{1} << 40;

}  // namespace weightsync
