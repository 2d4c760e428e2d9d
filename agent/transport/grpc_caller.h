// The server's ends of the Pair and Carry calls.
#pragma once

#include "agent/transport/nccl_sender.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/sync_stream.h"

namespace weightsync {

inline Caller PairCaller(const grpc::ServerContext& context, grpc::ServerWriter<pb::Pairing>& writer) {
  return {.there = [&] { return !context.IsCancelled(); },
          .answer = [&](const pb::Pairing& pairing) { return writer.Write(pairing); }};
}

inline Caller CarryCaller(const grpc::ServerContext& context,
                          grpc::ServerReaderWriter<pb::Announcement, pb::Ask>& stream) {
  return {.there = [&] { return !context.IsCancelled(); },
          .announce = [&](const pb::Announcement& announcement) { return stream.Write(announcement); },
          .await_receive =
              [&] {
                pb::Ask ready;
                return stream.Read(&ready);
              }};
}

}  // namespace weightsync
