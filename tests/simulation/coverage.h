#pragma once

#include <array>
#include <bitset>

namespace weightsync::simulation {

// The states without which a pass would prove little.
enum Reached {
  kAbortedFill,
  kStepsDisagreed,
  kSupersededInCall,
  kLateWord,
  kResumedRefused,
  kDeadJoiner,
  kNewWorldSize,
  kDelivering,
  kGaveUpOnReplica,
  kDeadlineEnforced,
  kTakenUp,
  kProvedByReceipt,
  kTwoLinks,
  kDuplicate,
  kStoreRefused,
  kFetchedPiece,
  kRelayedPiece,
  kPieceFromStore,
  kDeferredPiece,
  kFedPiece,
  kRelayedFeed,
  kRelayBypassed,
  kDamagedFrame,
  kDeltaApplied,
  kValuesApplied,
  kSeveralDeltas,
  kNothingSent,
  kTornUpdate,
  kStalledRound,
  kDirtyRound,
  kRepair,
  kAudit,
  kWoken,
  kJoinerWithoutTrainer,
  kReleased,
  kReachedCount,
};

inline constexpr std::array kReachedNames = {
    "a version was aborted while it was filled",
    "trainer ranks published different steps",
    "a rank was superseded in the middle of its work",
    "a rank finished work after it had lost its place",
    "a superseded rank tried to come back",
    "a dead rank's join came to a seat that was taken",
    "the trainer committed in another world size",
    "a publish waited for delivery",
    "the trainer gave up on a replica",
    "the coordinator ended a call at a deadline",
    "a new coordinator took a commit up",
    "a replica proved its version to a coordinator that had none",
    "a node had two links to its coordinator",
    "a message came twice",
    "the ledger refused a trainer's store",
    "a piece was fetched from its source",
    "a piece was fetched from a relay",
    "a piece was fetched from another rollout node's store",
    "a piece streamed before it had a fingerprint",
    "a piece was fed by its source",
    "a piece was fed by a relay",
    "a relay was passed over",
    "a damaged frame was fetched again",
    "a delta of differences was applied",
    "a delta of values was applied",
    "a laggard applied several deltas to one piece",
    "an engine that had lost its agent needed no bytes",
    "an update failed after it had written",
    "a round found no source",
    "a read-only round found damage",
    "a piece failed verification and was sent again",
    "an update was audited",
    "an engine woke from an offload",
    "a joiner caught up while the trainer was idle",
    "a deserted sync freed its memory",
};
static_assert(kReachedNames.size() == kReachedCount);

using Coverage = std::bitset<kReachedCount>;

}  // namespace weightsync::simulation
