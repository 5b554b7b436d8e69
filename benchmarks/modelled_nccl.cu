// NCCL's functions over the modelled links of `rhea rehearse`, for a peer to load in NCCL's place (LD_PRELOAD).
//
// NCCL is not told where a communicator's ranks lie. So RHEA_STRIDES gives, for each size of communicator whose ranks
// are not neighbours, their distance: "32:8" for shard 32 x TP 8.
#include <cstdlib>
#include <cstring>
#include <string>

#include "rhea/framework/distributed/link_speeds.h"
#include "rhea/kernels/link/launch.h"

using rhea::kernels::LinkArgs;
using rhea::kernels::LinkCopy;
using rhea::kernels::Stream;

// NOLINTBEGIN(misc-use-internal-linkage): the functions that take these would not be exported otherwise.
struct Group {
  int size, rank, stride;
};

struct NcclId {
  char bytes[128];
};
// NOLINTEND(misc-use-internal-linkage)

namespace {

/// The collectives between ncclGroupStart() and ncclGroupEnd() are one launch.
class Launch {
 public:
  void open() { ++depth_; }

  int close() {
    if (--depth_ == 0) flush();
    return 0;
  }

  /// `rounds` is how often the larger of the copy's sides goes round the ring.
  int add(const LinkCopy& copy, double rounds, const Group& group, Stream stream) {
    if (args_.count == LinkArgs::kMostCopies) flush();
    open();
    args_.copies[args_.count++] = copy;
    bytes_ += rounds * static_cast<double>(std::max(copy.to_bytes, copy.from_bytes)) * (group.size - 1) / group.size;
    group_ = group;
    stream_ = stream;
    return close();
  }

 private:
  void flush() {
    if (args_.count == 0) return;
    args_.nanoseconds = static_cast<int64_t>(1e9 * rhea::LinkSpeeds().ring_seconds(bytes_, group_.size, group_.stride));
    args_.multiprocessors = rhea::kernels::kLinkMultiprocessors;
    rhea::kernels::launch_link(args_, stream_);
    args_.count = 0;
    bytes_ = 0;
  }

  int depth_ = 0;
  LinkArgs args_{};
  double bytes_ = 0;
  Group group_{};
  Stream stream_ = nullptr;
};

thread_local Launch pending;

size_t element_bytes(int type) { return "114488248211"[type] - '0'; }  // In the order of ncclDataType_t.

int join(Group** group, int size, int rank) {
  const char* variable = std::getenv("RHEA_STRIDES");
  const std::string strides = "," + std::string(variable != nullptr ? variable : "");
  const std::string key = "," + std::to_string(size) + ":";
  const size_t at = strides.find(key);
  *group = new Group{size, rank, at == std::string::npos ? 1 : std::stoi(strides.substr(at + key.size()))};
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): these are NCCL's signatures.
extern "C" {

int ncclGetUniqueId(NcclId* id) {
  std::memset(id, 1, sizeof(NcclId));
  return 0;
}
int ncclCommInitRank(Group** group, int size, NcclId, int rank) { return join(group, size, rank); }
int ncclCommInitRankConfig(Group** group, int size, NcclId, int rank, void*) { return join(group, size, rank); }
int ncclCommInitRankScalable(Group** group, int size, int rank, int, NcclId*, void*) { return join(group, size, rank); }
int ncclCommGetAsyncError(Group*, int* state) { return *state = 0; }
int ncclCommFinalize(Group*) { return 0; }
int ncclCommDestroy(Group*) { return 0; }
int ncclCommAbort(Group*) { return 0; }
int ncclRedOpCreatePreMulSum(int* op, void*, int, int, Group*) { return *op = 0; }
int ncclRedOpDestroy(int, Group*) { return 0; }

int ncclGroupStart() {
  pending.open();
  return 0;
}
int ncclGroupEnd() { return pending.close(); }

int ncclAllGather(const void* piece, void* whole, size_t count, int type, Group* group, Stream stream) {
  const size_t bytes = count * element_bytes(type);
  return pending.add({whole, piece, bytes * group->size, bytes, element_bytes(type) <= 2}, 1, *group, stream);
}
int ncclReduceScatter(const void* whole, void* piece, size_t count, int type, int, Group* group, Stream stream) {
  const size_t bytes = count * element_bytes(type);
  return pending.add({piece, whole, bytes, bytes * group->size}, 1, *group, stream);
}
int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Group* group, Stream stream) {
  return pending.add({to, from, count * element_bytes(type), count * element_bytes(type)}, 2, *group, stream);
}
int ncclBroadcast(const void* from, void* to, size_t count, int type, int, Group* group, Stream stream) {
  return pending.add({to, from, count * element_bytes(type), count * element_bytes(type)}, 1, *group, stream);
}
int ncclBcast(void* data, size_t count, int type, int root, Group* group, Stream stream) {
  return ncclBroadcast(data, data, count, type, root, group, stream);
}
}
// NOLINTEND(readability-identifier-naming, readability-named-parameter)
