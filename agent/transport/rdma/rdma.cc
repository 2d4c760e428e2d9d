#include "agent/transport/rdma/rdma.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "agent/transport/rdma/backend.h"
#include "agent/transport/rdma/progress.h"

namespace weightsync::transport {
namespace rdma {
namespace {

// Hands each call to the progress thread.
class RdmaLink final : public Link {
 public:
  RdmaLink(std::shared_ptr<Progress> progress, std::shared_ptr<LinkEnd> end, Endpoints::Purpose purpose)
      : progress_(std::move(progress)), end_(std::move(end)), purpose_(std::move(purpose)) {}
  ~RdmaLink() override { Disown(absl::CancelledError("the link was dropped.")); }

  void Start() override {
    if (Post(
            [progress = progress_.get(), end = end_, purpose = purpose_] { progress->Attach(end, purpose); }))
      return;
    if (const std::shared_ptr<LinkOwner> owner = end_->Disown()) owner->Fail(Progress::SyncEnded());
  }
  void Hear(std::string_view note) override {
    Post([end = end_, note = std::string(note)] { end->Hear(note); });
  }
  void Move(Payload payload, Done done) override {
    Post([end = end_, move = LinkEnd::Move{std::move(payload), std::move(done)}]() mutable {
      end->Add(move);
    });
  }
  void Abort(const absl::Status& cause) override {
    // Dropping the owner may destroy this link, so that comes last.
    const std::shared_ptr<LinkOwner> owner = Disown(cause);
    end_->AwaitCall();
  }

 private:
  std::shared_ptr<LinkOwner> Disown(const absl::Status& cause) {
    std::shared_ptr<LinkOwner> owner = end_->Disown();
    if (owner != nullptr) Post([end = end_, cause] { end->End(cause); });
    return owner;
  }
  bool Post(Mailbox::Task task) { return progress_->mailbox()->Post(std::move(task)); }

  const std::shared_ptr<Progress> progress_;
  const std::shared_ptr<LinkEnd> end_;
  const Endpoints::Purpose purpose_;
};

class RdmaBackend final : public Backend {
 public:
  RdmaBackend(SyncContext& sync, DeviceFinder find)
      : sync_(sync),
        progress_(std::make_shared<Progress>(sync.account, std::move(find))),
        offer_(sync.account.ledger.Offer(sync.account.sync, *progress_)),
        watch_(sync.closing, [this](const absl::Status&) { progress_->Stop(); }) {}
  ~RdmaBackend() override { progress_->StopAndWait(); }

  // A buffer is out for a whole exchange of notes, which on a fast fabric is several times as long as its
  // read.
  Capabilities capabilities() const override {
    return {.transport = pb::RDMA, .needs_pool = true, .window = 8};
  }

  absl::Status Usable(const Gpu*) const override { return CheckHardware(); }

  absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options,
                                                std::shared_ptr<LinkOwner> owner) override {
    const bool sends = options.end == Link::End::kSender;
    const bool required = sync_.named() == pb::RDMA;
    // Only a sender gets here without hardware. Its receiver has some, so that is worth a mention.
    if (const absl::Status hardware = CheckHardware(); !required && !hardware.ok())
      return Unavailable(hardware.message());
    RETURN_IF_ERROR(progress_->Start());
    LinkEnd::Setup setup{std::move(owner), progress_->mailbox(), options.patience};
    return std::make_shared<RdmaLink>(
        progress_, sends ? MakeSender(std::move(setup)) : MakeReceiver(std::move(setup)),
        Endpoints::Purpose{sends ? Rail::Role::kIsRead : Rail::Role::kReads, required, options.local_host});
  }

 private:
  const SyncContext& sync_;
  const std::shared_ptr<Progress> progress_;
  const std::shared_ptr<const void> offer_;
  const Interrupt::Watch watch_;
};

std::vector<std::string> ListProviders(const Libfabric& fabric) {
  const std::shared_ptr<fi_info> list = fabric.Query().value_or(nullptr);
  std::vector<std::string> lines;
  for (const fi_info* info = list.get(); info != nullptr; info = info->next) {
    std::string line = Describe(info->fabric_attr->prov_name, {info->domain_attr->name});
    if (std::ranges::find(lines, line) == lines.end()) lines.push_back(std::move(line));
  }
  return lines;
}

// Opens each device and registers a buffer with it, as that is where limits and permissions show.
absl::StatusOr<std::string> TryDevices(const std::vector<Device>& devices) {
  memory::Ledger ledger(INT64_MAX);
  ASSIGN_OR_RETURN(const Bytes buffer,
                   memory::MapArena({ledger, ""}, Tag::kTransport, "a test", kBufferBytes));
  std::vector<std::string> names;
  absl::Status failure;
  for (const Device& device : devices) {
    const absl::StatusOr<std::unique_ptr<Rail>> rail = Rail::Open(device, Rail::Role::kReads);
    const absl::Status status = rail.ok() ? (*rail)->Register(buffer, kBufferBytes).status() : rail.status();
    if (status.ok()) names.push_back(device.follows_host ? "the agent's own address" : device.name);
    failure.Update(status);
  }
  if (names.empty()) return failure;
  return absl::StrCat(Describe(devices[0].provider(), names), failure.ok() ? "" : ", and no more, as ",
                      absl::StripSuffix(failure.message(), "."));
}

}  // namespace

std::unique_ptr<Backend> CreateBackend(SyncContext& sync, DeviceFinder find) {
  return std::make_unique<RdmaBackend>(sync, std::move(find));
}

}  // namespace rdma

std::unique_ptr<Backend> CreateRdmaBackend(SyncContext& sync) {
  return rdma::CreateBackend(sync, rdma::FindDevices);
}

void PrepareFabricEnvironment() { rdma::SetDefaultSettings(); }

FabricFindings ExamineFabric() {
  const absl::StatusOr<const rdma::Libfabric*> fabric = rdma::Libfabric::Load();
  const absl::StatusOr<std::vector<rdma::Device>> devices = rdma::FindDevices("127.0.0.1");
  FabricFindings findings{
      .version = fabric.ok() ? absl::StatusOr<std::string>((*fabric)->version()) : fabric.status(),
      .rails = devices.ok() ? rdma::TryDevices(*devices) : devices.status(),
      .automatic = rdma::CheckHardware()};
  if (fabric.ok()) findings.providers = rdma::ListProviders(**fabric);
  findings.automatic.Update(findings.rails.status());
  if (devices.ok()) findings.automatic.Update(rdma::CheckSuitsAuto(devices->front().provider()));
  return findings;
}

}  // namespace weightsync::transport
