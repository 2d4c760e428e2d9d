#include "agent/transport/attend.h"

#include "absl/cleanup/cleanup.h"
#include "agent.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"

namespace weightsync::transport {

absl::Status AttendByGrpc(const Credentials& credentials, const std::string& address,
                          Queue<pb::Event>& events, const std::function<void(pb::Directive&&)>& handler,
                          Interrupt& interrupt) {
  const absl::Cleanup close = [&] { events.Close(); };
  RETURN_IF_ERROR(interrupt.status());
  ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel, Dialer(address, credentials).Channel());
  pb::Agent::Stub stub(channel);
  grpc::ClientContext context;
  const Interrupt::Watch watch(interrupt, [&](const absl::Status&) { context.TryCancel(); });
  const auto stream = stub.Attend(&context);
  // A write fails only once the stream has ended, and cancelling then would hide the reason.
  const absl::Status conversed = Converse<pb::Directive>(*stream, events, handler, [] {});
  if (!conversed.ok()) context.TryCancel();
  const grpc::Status finished = stream->Finish();
  RETURN_IF_ERROR(conversed);
  RETURN_IF_ERROR(interrupt.status());
  RETURN_IF_ERROR(FromGrpc(finished, address));
  return Unavailable("the agent at ", address, " closed the connection.");
}

}  // namespace weightsync::transport
