#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace cuda_double {

// One rank's Unix sockets: one to each rank and one from each, itself included. Their names are abstract, so
// the ranks must share a network namespace. A method that fails throws a Refusal with an ncclResult_t.
class Mesh {
 public:
  struct Member {
    int rank;
    int ranks;
    int device;
    uint64_t host;
  };

  Mesh(uint64_t token, const Member& self)
      : token_(token), self_(self), to_(self.ranks, -1), from_(self.ranks, -1) {}
  ~Mesh();

  const Member& self() const { return self_; }

  // Waits for all the ranks.
  void Join();
  // Neither returns before the peer has begun the other. One thread at a time for each peer and direction.
  void Send(int peer, const std::byte* data, uint64_t bytes);
  void Receive(int peer, std::byte* data, uint64_t bytes);

  // From any thread. It ends every wait, here and at the peers.
  void Close();
  bool closed() const { return closed_; }

 private:
  int Keep(int socket);
  int Connect(int rank);

  const uint64_t token_;
  const Member self_;
  std::vector<int> to_;
  std::vector<int> from_;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::vector<int> sockets_;  // Guarded by `mutex_`.
};

}  // namespace cuda_double
