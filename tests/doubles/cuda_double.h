#pragma once

// libcuda_double.so and libnccl_double.so are test doubles of the CUDA driver and of NCCL. They move real
// bytes, and are as strict as the documentation allows the real ones to be. A call that breaks the contract
// gets the documented error, and a line on stderr that starts "cuda double: violation:" or
// "nccl double: violation:". They say nothing about speed, or about races between a kernel's threads.
//
// CUDA_DOUBLE_DEVICES   The devices that this process sees, in ordinal order. The default is "0,1". Device N
//                       has the UUID GPU-00000000-0000-0000-0000-0000000000XX, where XX is N + 1 in hex,
//                       and is on PCI bus N + 1.
// CUDA_DOUBLE_STATS     A folder. From cuInit on, the file <pid> in it has a line "<counter> <value>" for
//                       each of kCounterNames. It is overwritten in place, and outlasts the process.
// CUDA_DOUBLE_FAULTS    A file that may be missing, and may change at any time. It has one fault a line:
//
//   <cuFunction> fail:N|hang|crash    N is a CUresult. Names have no _v2. A crash is SIGKILL.
//   kernel corrupt                    Fingerprints, and what a kernel stores to weights, are wrong.
//   kernel idle                       What a kernel stores to weights is dropped.
//   kernel fail|stall                 A failure is an illegal address, and sticks to the device.
//   compute-mode exclusive
//   peer-access none
//   read-only-pinning none
//   nccl-network Socket               What NCCL_DEBUG=INFO says that a communicator uses, in place of IB.
//   nccl-init stall|fail
//   nccl-transfer stall|fail|corrupt
//   ncclCommAbort hang
//
// Weights are what is adopted, and what is mapped by cuMemMap.
// A hang or a stall ends when its line is gone. One in NCCL also ends when the communicator is aborted.

#include <cstdint>

namespace cuda_double {

// Those up to "communicators" say what is held now. The others only rise.
inline constexpr const char* kCounterNames[] = {
    "contexts",
    "streams",
    "allocated_bytes",
    "mapped_bytes",
    "registered_bytes",  // With those of cuMemHostAlloc.
    "communicators",
    "launches",
    "host_waits",     // Calls that synchronise a stream or a context.
    "context_waits",  // Those for a context.
    // These two include what kernels load from the host's memory and store to it.
    "host_to_device_bytes",
    "device_to_host_bytes",
    "device_to_device_bytes",
    "pageable_bytes",  // Of the copies to and from the host, those whose memory was not registered.
    "nccl_groups",
    "nccl_sent_bytes",
    "nccl_received_bytes",
    "violations",
};

}  // namespace cuda_double

extern "C" {
// Where the host can reach what a device pointer points to. Null unless it is mapped, and a device has
// access.
void* cuda_double_host_address(uint64_t device_pointer);
// Lets the kernels of the device with that ordinal use a range of the host's memory as the device's own, so
// that a CPU tensor can stand in for a CUDA tensor. It replaces every adopted range that it overlaps.
void cuda_double_adopt(void* data, uint64_t bytes, int ordinal);
// Of the range that begins there, if there is one.
void cuda_double_disown(void* data);
// -1 if there is no such counter.
int64_t cuda_double_count(const char* counter);
}
