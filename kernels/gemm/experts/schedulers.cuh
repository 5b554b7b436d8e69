// The schedulers of products whose rows are sorted into groups. Each group has a positive multiple of 64 rows, so no
// box crosses from one into the next. Only the device knows the groups' sizes, and rows after the last group cost
// nothing. Where k runs along the rows of FP8 operands, that multiple is 128.
#pragma once

#include "rhea/kernels/gemm/gemm.cuh"

namespace rhea::kernels::hopper {

/// A left operand whose row i is row index[i] of a table, or zeros where that is -1.
struct Gathered {
  const uint16_t* table;
  const int64_t* index;
  int width;
};

struct Groups {
  const int32_t* ends;
  int count, rows;

  __device__ int start(int group) const { return group > 0 ? ends[group - 1] : 0; }
};

/// This block's half of a tile, as its feeders see it.
struct Assignment {
  int3 at;
  int first_k, steps;  ///< No steps mean that there is no tile left.
  int weight;          ///< Which group's matrix the right operand is.
  int own_rows;        ///< How many rows from at.y on may be written.
};

/// Each group has its own weight: out[rows of g] = x[rows of g] @ weight[g].
struct ByRows {
  Groups groups;
  int depth, width;

  struct Cursor {
    int group = 0, first_tile = 0;
  };

  template <class Epilogue>
  int most_tiles() const {
    return (groups.rows / kTile + groups.count) * tiles_along(width, Epilogue::kUnits);
  }

  __device__ int3 nowhere() const { return {0, groups.rows, 0}; }

  /// A cluster's tiles come in rising order, so the search for their groups goes on from where it was.
  template <class Epilogue>
  __device__ Assignment locate(int tile, Cursor& cursor) const {
    const int across = tiles_along(width, Epilogue::kUnits);
    for (; cursor.group < groups.count; ++cursor.group) {
      const int start = groups.start(cursor.group);
      const int end = groups.ends[cursor.group];
      const int own = tile - cursor.first_tile;
      if (own < tiles_along(end - start) * across) {
        const int3 at = place_in_bands<Epilogue::kUnits>(own, end - start, width);
        return {{at.x, start + at.y, 0}, 0, tiles_along(depth, kBox), cursor.group, end - start - at.y};
      }
      cursor.first_tile += tiles_along(end - start) * across;
    }
    return {};
  }
};

/// Each group has its own result: out[g] = x[rows of g]^T @ weight[rows of g], of [height, width].
struct ByDepth {
  Groups groups;
  int height, width;

  struct Cursor {};

  template <class Epilogue>
  int most_tiles() const {
    return groups.count * tiles_along(height) * tiles_along(width);
  }

  __device__ int3 nowhere() const { return {0, height, 0}; }

  template <class Epilogue>
  __device__ Assignment locate(int tile, Cursor& /*cursor*/) const {
    const int in_group = tiles_along(height) * tiles_along(width);
    const int group = tile / in_group;
    if (group >= groups.count) return {};
    const int start = groups.start(group);
    const int3 at = place_in_bands<kTile>(tile % in_group, height, width);
    constexpr int kRowsPerK = 2 / sizeof(typename Epilogue::Operand);
    return {
        {at.x, at.y, group}, start / kRowsPerK, (groups.ends[group] - start) / (kRowsPerK * kBox), 0, height - at.y};
  }
};

/// Feeds the tiles of ByRows or ByDepth. The feeders run ahead, so they find each tile, and leave a note of it in its
/// first stage. Tensor copies cannot gather rows, so to do that a whole warpgroup feeds.
template <class Tiling, bool Gathers>
struct Grouped : Tiling {
  static constexpr int kFeeders = Gathers ? kWarpgroup : 1;

  Gathered x;
  int* next_tile;  ///< TileQueue's counter. May be null.

  template <class Epilogue, class Maps>
  __device__ void feed(const Maps& maps, Stage stage) const {
    typename Tiling::Cursor cursor;
    for (int n = 0;; ++n) {
      const Assignment tile = Tiling::template locate<Epilogue>(claim(stage, n), cursor);
      if (tile.steps == 0) return announce_end(stage);
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, ++stage.count) fill<Epilogue>(maps, stage, tile, step);
    }
  }

  template <class Epilogue>
  __device__ Tile await(int /*n*/, const Stage& stage, int warpgroup) const {
    stage.full().wait(stage.parity());
    const int4 note = read_note(stage);
    const int steps = __shfl_sync(~0U, note.w / 4, 0);  // This shows the assembler that a warp loops as one.
    const bool is_wanted = warpgroup < note.w % 4;
    return {is_wanted ? int3{note.x, note.y + warpgroup * kBox, note.z} : Tiling::nowhere(), steps, steps == 0};
  }

 private:
  __device__ int claim(const Stage& stage, int n) const {
    const TileQueue queue{stage.base, next_tile};
    if constexpr (!Gathers) return queue.claim(n);
    if (threadIdx.x == 0) queue.claim(n);
    __syncwarp();
    return queue.await(n);
  }

  /// The last word has the steps, and in its low bits how many of the two warpgroups have rows to write.
  __device__ static void write_note(const Stage& stage, const Assignment& tile) {
    const int warpgroups = min(2, tiles_along(max(tile.own_rows, 0), kBox));
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(stage.note()), "r"(tile.at.x), "r"(tile.at.y),
                 "r"(tile.at.z), "r"(4 * tile.steps + warpgroups)
                 : "memory");
  }

  __device__ static int4 read_note(const Stage& stage) {
    int4 note;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(note.x), "=r"(note.y), "=r"(note.z), "=r"(note.w)
                 : "r"(stage.note())
                 : "memory");
    return note;
  }

  __device__ static void announce_end(const Stage& stage) {
    stage.empty().wait(stage.parity() ^ 1);
    if (threadIdx.x == 0) {
      write_note(stage, {});
      stage.full().arrive();
    }
    if constexpr (Gathers) stage.full().arrive();
  }

  template <class Epilogue, class Maps>
  __device__ void fill(const Maps& maps, const Stage& stage, const Assignment& tile, int step) const {
    const int k = tile.first_k + step * kBox;
    if constexpr (Gathers) {
      // Where k runs along the rows, every step has new ones. Their indices are fetched two steps ahead.
      if (!Epilogue::kXIsKMajor && step + 2 < tile.steps) prefetch(x.index + k + 2 * kBox + threadIdx.x % kBox);
      gather(stage, x_corner<Epilogue>(tile.at, static_cast<int>(threadIdx.x / kBox), k));
    } else {
      stage.empty().wait(stage.parity() ^ 1);
    }
    if (threadIdx.x != 0) return;
    if (step == 0) write_note(stage, tile);
    stage.full().expect(kStageBytes - (Gathers ? 2 * kBoxBytes : 0));
    for (int i = 0; i < 2; ++i) {
      const int box = 2 * half_of_tile() + i;
      int3 corner = Epilogue::weight_corner(tile.at.x, box, k);
      corner.z += tile.weight * Epilogue::kMatricesPerWeight;
      if constexpr (!Gathers)
        copy_box(stage.boxes() + i * kBoxBytes, maps.x, x_corner<Epilogue>(tile.at, i, k), stage.full());
      copy_box_to_both(stage.boxes() + (2 + box) * kBoxBytes, maps.weight, corner, stage.full());
    }
  }

  /// 64 threads fill a box, each the same 16 bytes of eight rows. They look the rows up while the stage is still in
  /// use.
  __device__ void gather(const Stage& stage, int3 corner) const {
    constexpr int kRows = 8;
    const int first = static_cast<int>(threadIdx.x % kBox / kPack * kRows);
    const int column = static_cast<int>(threadIdx.x % kPack * kPack);
    const bool is_inside = corner.y < Tiling::groups.rows && corner.x + column < x.width;
    int rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = is_inside ? static_cast<int>(__ldg(x.index + corner.y + first + i)) : -1;
    stage.empty().wait(stage.parity() ^ 1);
    const uint32_t box = stage.boxes() + threadIdx.x / kBox * kBoxBytes;
    const uint16_t* from = x.table + (is_inside ? corner.x + column : 0);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      copy_pack(address_in_box(box, first + i, column), from + int64_t{max(rows[i], 0)} * x.width, rows[i] >= 0);
    stage.full().arrive_after_packs();
  }
};

}  // namespace rhea::kernels::hopper
