#include "agent/transport/rdma/devices.h"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace weightsync::transport::rdma {
namespace {

constexpr absl::string_view kOnSockets[] = {"net", "sockets", "tcp", "udp"};
// rxd is what is left of verbs on a device with no IP address. It copies reads through datagrams.
constexpr absl::string_view kOtherImitations[] = {"ofi_rxd", "shm", "sm2"};
constexpr char kHardwareAdvice[] =
    "For RDMA the agent needs the files in /dev/infiniband, the device's libibverbs provider, and an IP "
    "address "
    "on the device.";

template <typename Range>
bool Has(const Range& range, absl::string_view item) {
  return std::ranges::find(range, item) != std::ranges::end(range);
}

// Null unless the device has an IP address.
const sockaddr* SocketAddressOf(const fi_info& info) {
  const bool ip = info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                  info.addr_format == FI_SOCKADDR_IN6;
  return ip ? static_cast<const sockaddr*>(info.src_addr) : nullptr;
}

// Four bytes, sixteen or none.
std::string IpBytes(const sockaddr* address) {
  if (address != nullptr && address->sa_family == AF_INET)
    return {reinterpret_cast<const char*>(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr), 4};
  if (address != nullptr && address->sa_family == AF_INET6)
    return {reinterpret_cast<const char*>(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr), 16};
  return "";
}

// Such an address names an interface of the machine that it came from, so a peer cannot use it.
bool IsLinkLocal(const std::string& ip) { return ip.size() == 16 && ip.starts_with("\xfe\x80"); }

std::string Masked(std::string ip, const std::string& mask) {
  for (size_t i = 0; i < std::min(ip.size(), mask.size()); ++i) ip[i] &= mask[i];
  return ip;
}

// The narrowest of the interfaces' networks that holds the address.
std::string SubnetOf(const std::string& ip) {
  ifaddrs* all = nullptr;
  if (ip.empty() || getifaddrs(&all) != 0) return "";
  std::string narrowest;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const std::string mask = IpBytes(each->ifa_netmask);
    if (Masked(IpBytes(each->ifa_addr), mask) == Masked(ip, mask)) narrowest = std::max(narrowest, mask);
  }
  freeifaddrs(all);
  return narrowest.empty() ? "" : Masked(ip, narrowest);
}

// The library lists a device once for each of its addresses and protocols. IPv4 wins, as both ends must
// agree.
std::vector<Device> DevicesIn(const Libfabric& fabric, const std::shared_ptr<fi_info>& list) {
  std::map<std::string, Device> by_name;
  for (fi_info* info = list.get(); info != nullptr; info = info->next) {
    const std::string ip = IpBytes(SocketAddressOf(*info));
    // Verbs also lists each port by its GID, at which rxm cannot open a domain.
    if (IsLinkLocal(ip) || info->addr_format == FI_SOCKADDR_IB) continue;
    if (!by_name.empty() && by_name.begin()->second.provider() != info->fabric_attr->prov_name) continue;
    const std::string name(absl::StripSuffix(info->domain_attr->name, "-xrc"));
    const auto known = by_name.find(name);
    if (known == by_name.end() || ip.size() < IpBytes(SocketAddressOf(*known->second.info)).size())
      by_name[name] = {&fabric, {list, info}, name, SubnetOf(ip)};
  }
  std::vector<Device> devices;
  for (auto& [name, device] : by_name) {
    if (devices.size() < kMostRails) devices.push_back(std::move(device));
  }
  return devices;
}

absl::StatusOr<std::vector<Device>> DeviceAt(const Libfabric& fabric, const std::string& provider,
                                             absl::string_view local_host) {
  local_host = absl::StripSuffix(absl::StripPrefix(local_host, "["), "]");
  // A socket that listens on both families shows an IPv4 address in this form.
  if (local_host.find('.') != absl::string_view::npos) absl::ConsumePrefix(&local_host, "::ffff:");
  const std::string host(local_host);
  ASSIGN_OR_RETURN(const std::shared_ptr<fi_info> info,
                   host.empty() ? nullptr : fabric.Query(provider, host));
  if (info == nullptr)
    return Unavailable("libfabric's provider ", provider, " cannot listen at \"", host, "\".");
  return std::vector<Device>{{&fabric, info, host, SubnetOf(IpBytes(SocketAddressOf(*info))), true}};
}

}  // namespace

absl::StatusOr<std::vector<Device>> FindDevices(const std::string& local_host) {
  ASSIGN_OR_RETURN(const Libfabric* fabric, Libfabric::Load());
  ASSIGN_OR_RETURN(const std::shared_ptr<fi_info> list, fabric->Query());
  std::vector<Device> devices = DevicesIn(*fabric, list);
  if (devices.empty()) {
    const std::string asked = Setting("FI_PROVIDER");
    return Unavailable("libfabric has no provider that reads remote memory",
                       asked.empty() ? "" : ", with FI_PROVIDER=", asked, ". ", kHardwareAdvice);
  }
  const std::string provider = devices[0].provider();
  const std::string core = provider.substr(0, provider.find(';'));
  if (!Has(kOnSockets, core)) return devices;

  const std::string variable = absl::StrCat("FI_", absl::AsciiStrToUpper(core), "_IFACE");
  const std::string interface = Setting(variable);
  if (interface.empty()) return DeviceAt(*fabric, provider, local_host);
  // The library adds loopback to the choice, and takes a name that it does not know to mean every interface.
  std::erase_if(devices, [&](const Device& device) { return device.name != interface; });
  if (devices.empty())
    return Unavailable(variable, " is \"", interface, "\", but no such interface is up with an IP address.");
  return devices;
}

std::string Describe(const std::string& provider, const std::vector<std::string>& devices) {
  return absl::StrCat(provider, " on ", absl::StrJoin(devices, ", "));
}

absl::Status CheckHardware() {
  if (!Setting("FI_PROVIDER").empty()) return absl::OkStatus();
  for (const char* folder : {"/dev/infiniband", "/sys/class/infiniband"}) {
    std::error_code error;
    if (!std::filesystem::is_empty(folder, error) && !error) return absl::OkStatus();
  }
  return absl::NotFoundError("the node has no RDMA device.");
}

absl::Status CheckSuitsAuto(const std::string& provider) {
  // A list that begins with a caret names the providers to leave out.
  const std::string setting = absl::AsciiStrToLower(Setting("FI_PROVIDER"));
  const std::vector<std::string> asked =
      absl::StrSplit(setting.starts_with('^') ? "" : setting, absl::ByAnyChar(",;"));
  bool imitates = false;
  for (const std::string& layer : std::vector<std::string>(absl::StrSplit(provider, ';'))) {
    if (!Has(kOnSockets, layer) && !Has(kOtherImitations, layer)) continue;
    if (Has(asked, layer)) return absl::OkStatus();
    imitates = true;
  }
  if (!imitates) return absl::OkStatus();
  return Unavailable("libfabric's best provider is ", provider, ", which only imitates RDMA. ",
                     kHardwareAdvice);
}

std::vector<RailPair> PairRails(const std::vector<std::string>& receiver,
                                const std::vector<std::string>& sender) {
  struct Group {
    std::vector<int> receiver, sender;
  };
  std::map<std::string, Group> groups;
  for (int i = 0; i < std::ssize(receiver); ++i)
    groups[Has(sender, receiver[i]) ? receiver[i] : ""].receiver.push_back(i);
  for (int i = 0; i < std::ssize(sender); ++i)
    groups[Has(receiver, sender[i]) ? sender[i] : ""].sender.push_back(i);

  std::vector<RailPair> pairs;
  for (const auto& [subnet, group] : groups) {
    if (group.receiver.empty() || group.sender.empty()) continue;
    for (size_t i = 0; i < std::max(group.receiver.size(), group.sender.size()); ++i)
      pairs.push_back({group.receiver[i % group.receiver.size()], group.sender[i % group.sender.size()]});
  }
  return pairs;
}

}  // namespace weightsync::transport::rdma
