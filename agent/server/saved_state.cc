#include "agent/server/saved_state.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/log.h"

namespace weightsync::server {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kFormat = 1;
// Versions may skip, so a bound is saved ahead of them, and few publishes wait for the disk.
constexpr uint64_t kVersionsAhead = 100;

absl::Status ReplaceFile(const fs::path& path, const std::string& text) {
  const fs::path draft = path.string() + ".new";
  unlink(draft.c_str());  // It may be a link, or another user's.
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const Descriptor folder(file.valid() ? open(path.parent_path().c_str(), O_RDONLY | O_CLOEXEC) : -1);
  if (!folder.valid() || write(file.get(), text.data(), text.size()) != std::ssize(text) ||
      fsync(file.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0 || fsync(folder.get()) != 0) {
    return Unavailable("cannot write ", path.string(), ": ", ErrnoText(errno), ".");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<SavedState>> SavedState::Open(const fs::path& folder) {
  auto state = std::make_unique<SavedState>();
  if (folder.empty()) return state;
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) return Unavailable("cannot create ", folder.string(), ": ", error.message(), ".");
  state->lock_ = Descriptor(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  // Some network file systems lock no folder, which is no reason not to serve.
  if (flock(state->lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    return Unavailable("another agent is using ", folder.string(), ". Give each its own --state-dir.");
  state->file_ = folder / "state.json";
  struct stat file {};
  if (lstat(state->file_.c_str(), &file) != 0) return state;
  if (file.st_uid != geteuid() && file.st_uid != 0) {
    return Unavailable(state->file_.string(), " belongs to user ", file.st_uid,
                       ", who could configure the agent through it. ", "Give it to user ", geteuid(),
                       " with chown, or remove it.");
  }
  absl::MutexLock lock(&state->mutex_);
  RETURN_IF_ERROR(state->Read());
  return state;
}

absl::Status SavedState::Read() {
  try {
    const Json json = Json::parse(std::ifstream(file_));
    if (json.at("format") != kFormat) {
      return Unavailable(file_.string(), " has format ", json.at("format").dump(),
                         ", and this agent reads format ", kFormat, ".");
    }
    configuration_.set_generation(json.at("generation").get<uint64_t>());
    configuration_.set_node(json.at("node").get<std::string>());
    for (const auto& [name, saved] : json.at("syncs").items()) {
      pb::SyncConfiguration& sync = (*configuration_.mutable_syncs())[name];
      sync.set_spec(saved.at("spec").get<std::string>());
      sync.set_coordinator(saved.at("coordinator").get<std::string>());
      sync.set_uid(saved.value("uid", ""));
      sync.set_revision(saved.value("revision", int64_t{0}));
      sync.set_running_spec(saved.value("runningSpec", ""));
      const Json pods = saved.value("pods", Json::object());
      for (const auto& [uid, pod] : pods.items()) {
        pb::PodRoles& roles = (*sync.mutable_pods())[uid];
        roles.set_trainer(pod.at("trainer").get<bool>());
        for (const Json& group : pod.at("groups")) roles.add_groups(group.get<std::string>());
      }
      versions_[name].seen = versions_[name].saved = saved.at("versionBound").get<uint64_t>();
    }
  } catch (const Json::exception& error) {
    return Unavailable("cannot read ", file_.string(), ": ", error.what());
  }
  return absl::OkStatus();
}

absl::Status SavedState::Write() {
  if (file_.empty()) return absl::OkStatus();
  Json json = {{"format", kFormat},
               {"generation", configuration_.generation()},
               {"node", configuration_.node()},
               {"syncs", Json::object()}};
  for (const auto& [name, sync] : configuration_.syncs()) {
    Json& saved = json["syncs"][name] = {{"spec", sync.spec()},
                                         {"coordinator", sync.coordinator()},
                                         {"versionBound", versions_.at(name).saved}};
    if (!sync.running_spec().empty()) saved["runningSpec"] = sync.running_spec();
    if (!sync.uid().empty()) saved.update({{"uid", sync.uid()}, {"revision", sync.revision()}});
    for (const auto& [uid, roles] : sync.pods())
      saved["pods"][uid] = {{"trainer", roles.trainer()}, {"groups", roles.groups()}};
  }
  written_ = ReplaceFile(file_, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  return written_;
}

absl::Status SavedState::Save(const pb::Configuration& configuration) {
  absl::MutexLock lock(&mutex_);
  std::map<std::string, Versions> next;
  for (const auto& [name, sync] : configuration.syncs()) {
    const auto last = configuration_.syncs().find(name);
    const bool same = last != configuration_.syncs().end() && last->second.uid() == sync.uid();
    Versions& versions = next[name] = same ? versions_[name] : Versions();
    versions.seen = std::max(versions.seen, sync.highest_version());
    versions.saved = std::max(versions.saved, versions.seen);
  }
  configuration_ = configuration;
  versions_ = std::move(next);
  return Write();
}

uint64_t SavedState::Highest(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = versions_.find(sync);
  return found == versions_.end() ? 0 : found->second.seen;
}

void SavedState::Note(const std::string& sync, uint64_t version) {
  absl::MutexLock lock(&mutex_);
  if (!configuration_.syncs().contains(sync)) return;
  Versions& versions = versions_[sync];
  const bool retry = !written_.ok() && version > versions.seen;
  versions.seen = std::max(versions.seen, version);
  if (version <= versions.saved && !retry) return;
  versions.saved = version + kVersionsAhead;
  // A full disk must not stop training. The sync's other agents know the version too.
  if (const absl::Status written = Write(); !written.ok())
    LogSparingly(Level::kError, "cannot save the version", {{"cause", std::string(written.message())}});
}

}  // namespace weightsync::server
