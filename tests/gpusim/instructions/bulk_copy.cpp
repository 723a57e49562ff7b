// TMA: its copies and descriptors, and cluster launch control, which answers in the same way.
#include <algorithm>
#include <cstring>
#include <memory>

#include "instructions/decode.h"
#include "machine/launch.h"
#include "machine/mbarrier.h"
#include "machine/tensor_map.h"

namespace gpusim {
namespace {

constexpr u32 kPiece = 16;  // bytes that move together

TensorMap& map_at(Warp& w, Space space, u64 address, Access access) {
  auto& map =
      *reinterpret_cast<TensorMap*>(w.memory(space, address, sizeof(TensorMap), 64, access));
  require(map.mark == TensorMap::kMark, "this is not a tensor map");
  return map;
}

// The part of a tensor that one copy moves.
struct Box {
  TensorMap map;
  std::vector<int> corner;

  size_t row_bytes() const { return map.box[0] * map.strides[0]; }
  size_t rows() const {
    size_t count = 1;
    for (u32 axis = 1; axis < map.rank; ++axis) count *= map.box[axis];
    return count;
  }

  // Calls `visit(offset in the box, global address, bytes)` for what each row has of the tensor.
  template <class Visit>
  void each_row(Visit visit) const {
    const i64 element = map.strides[0], first = std::clamp<i64>(-corner[0], 0, map.box[0]);
    const i64 last = std::clamp<i64>(map.extents[0] - corner[0], first, map.box[0]);
    require(corner.size() == map.rank, "the tensor map has another rank");
    require(map.address % kPiece == 0 && corner[0] * element % kPiece == 0,
            "TMA needs a box that starts at a multiple of 16 bytes");
    for (size_t row = 0, count = rows(); row < count; ++row) {
      u64 address = map.address + (corner[0] + first) * element;
      bool is_inside = last > first;
      for (size_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
        const i64 index = corner[axis] + i64(rest % map.box[axis]);
        is_inside &= u64(index) < map.extents[axis];
        address += index * map.strides[axis];
      }
      if (is_inside) visit(row * row_bytes() + first * element, address, (last - first) * element);
    }
  }
};

// A copy with no tensor map is a box of one row.
Box box_of(const Instruction& in, const Operand& global, Warp& w, int l) {
  if (!in.has("tensor")) {
    const u32 bytes = w[in.reg(2)][l];
    require(bytes % kPiece == 0, "a bulk copy moves multiples of 16 bytes");
    return {{.address = w.address(global, l),
             .extents = {bytes},
             .strides = {1},
             .box = {bytes},
             .rank = 1},
            {0}};
  }
  Box box{map_at(w, kGeneric, w.address(global, l), kRead), {}};
  for (const Operand& coordinate : global.parts) box.corner.push_back(w[coordinate.reg][l]);
  return box;
}

struct Delivery {
  std::vector<u8> data;
  u32 to, barrier;  // addresses in shared memory
  u32 swizzle_bytes = 0;
  Mask receivers = 0;        // ranks to multicast to; with none, `to` names the rank
  bool is_to_pairs = false;  // one of each pair of blocks counts the bytes of both

  void start(Cluster& cluster) && {
    const auto self = std::make_shared<Delivery>(std::move(*this));
    for (int rank : SetBits{receivers ? receivers : 1u << rank_of(to)}) {
      Block& block = cluster.block_of_rank(rank);
      for (u32 at = 0; at < self->data.size(); at += kPiece) {
        block.start_copy(swizzled(to + at, swizzle_bytes), kPiece);
      }
      cluster.transfers.push_back([self, &block] { self->land(block); });
    }
    ++progress;
  }

  void land(Block& block) const {
    for (u32 at = 0; at < data.size(); at += kPiece) {
      block.land_copy(swizzled(to + at, swizzle_bytes), &data[at], kPiece);
    }
    const u32 of_pair = (block.rank & ~1) | (rank_of(barrier) & 1);
    const u32 signalled = !receivers ? rank_of(barrier) : is_to_pairs ? of_pair : block.rank;
    Mbarrier::at(block.cluster->block_of_rank(signalled), barrier).complete_bytes(data.size());
  }
};

u32 shared_address(const Instruction& in, const Operand& operand, Warp& w, int l) {
  const u32 address = w.address(operand, l);
  require(!in.has("tensor") || address % 128 == 0,
          "TMA needs shared memory that is aligned to 128 bytes");
  return address;
}

Action load(const Instruction& in) {
  const bool has_map = in.has("tensor");
  const size_t barrier = has_map ? 2 : 3;
  return each_lane([=, &in, is_multicast = in.has("multicast::cluster")](Warp& w, int l) {
    const Box box = box_of(in, in.operands[1], w, l);
    Delivery delivery{.data = std::vector<u8>(box.rows() * box.row_bytes()),
                      .to = shared_address(in, in.operands[0], w, l),
                      .barrier = u32(w.address(in.operands[barrier], l)),
                      .swizzle_bytes = box.map.swizzle_bytes,
                      .receivers = is_multicast ? u16(w[in.reg(barrier + 1)][l]) : 0u,
                      .is_to_pairs = in.has("cta_group::2")};
    box.each_row([&](size_t offset, u64 address, size_t bytes) {
      w.block->check_global(address, bytes, kRead);
      memcpy(&delivery.data[offset], reinterpret_cast<u8*>(address), bytes);
    });
    std::move(delivery).start(*w.block->cluster);
  });
}

// When the store is waited for, its source must still be in place.
Action store(const Instruction& in) {
  return each_lane([&in](Warp& w, int l) {
    const Box box = box_of(in, in.operands[0], w, l);
    Block& block = *w.block;
    const auto read = [=, &block, from = shared_address(in, in.operands[1], w, l)] {
      std::vector<u8> data(box.rows() * box.row_bytes());
      for (u32 at = 0; at < data.size(); at += kPiece) {
        memcpy(&data[at], block.shared(swizzled(from + at, box.map.swizzle_bytes), kPiece, kPiece),
               kPiece);
      }
      return data;
    };
    box.each_row(
        [&](size_t, u64 address, size_t bytes) { block.check_global(address, bytes, kWrite); });
    w.bulk_copies[l].add([=, data = read()] {
      require(read() == data, "a race: shared memory changed while TMA was reading it");
      box.each_row([&](size_t offset, u64 address, size_t bytes) {
        memcpy(reinterpret_cast<u8*>(address), &data[offset], bytes);
      });
      ++progress;
    });
  });
}

// The answer to try_cancel is opaque. Ours is the block's three indices, and whether there is one.
Action try_cancel(const Instruction& in) {
  return each_lane([&in, is_to_all = in.has("multicast::cluster::all")](Warp& w, int l) {
    Cluster& cluster = *w.block->cluster;
    Delivery delivery{.data = std::vector<u8>(16),
                      .to = u32(w.address(in.operands[0], l)),
                      .barrier = u32(w.address(in.operands[1], l)),
                      .receivers = is_to_all ? (1u << cluster.blocks.size()) - 1 : 0};
    // A card may refuse, though clusters are left.
    if (const auto block = chance() % 8 ? cluster.launch->take_next_cluster() : std::nullopt) {
      memcpy(delivery.data.data(), block->data(), sizeof *block);
      delivery.data[12] = true;
    }
    std::move(delivery).start(cluster);
  });
}

Action query_cancel(const Instruction& in) {
  const std::string axis = in.after("get_first_ctaid::");
  const size_t first = in.has("is_canceled") ? 3 : axis.empty() ? 0 : axis[0] - 'x';
  return each_lane([=, &in, results = in.operands[0].regs()](Warp& w, int l) {
    const u64 low = w[in.reg(1)][l], high = w[in.reg(1) + 1][l];
    const u64 answer[] = {low, low >> 32, high, high >> 32};
    for (size_t i = 0; i < results.size(); ++i) w[results[i]][l] = answer[first + i];
  });
}

}  // namespace

Action decode_bulk_copy(const Instruction& in) {
  if (in.has("prefetch")) return no_effect;
  if (!in.has("global")) return {};
  return space_of(in) == kGlobal ? store(in) : load(in);
}

Action decode_tensor_map(const Instruction& in) {
  if (in.has("cp_fenceproxy")) {
    return whole_warp([&in](Warp& w) {
      const TensorMap& map = map_at(w, kShared, w.address(in.operands[1], 0), kRead);
      memcpy(w.memory(kGlobal, w.address(in.operands[0], 0), sizeof map, 128, kWrite), &map,
             sizeof map);
    });
  }
  return each_lane([&in, space = space_of(in)](Warp& w, int l) {
    TensorMap& map = map_at(w, space, w.address(in.operands[0], l), kWrite);
    const u64 first = w[in.reg(1)][l], second = w[in.reg(2)][l];
    if (in.has("global_address")) {
      map.address = first;
    } else if (in.has("global_dim")) {
      require(u32(first) < std::size(map.extents), "a tensor map has no such axis");
      map.extents[u32(first)] = u32(second);
    } else {
      require(u32(first) + 1 < std::size(map.strides), "a tensor map has no such axis");
      require(second % kPiece == 0, "a tensor map's stride is no multiple of 16 bytes");
      map.strides[u32(first) + 1] = second;
    }
  });
}

Action decode_launch_control(const Instruction& in) {
  return in.has("try_cancel") ? try_cancel(in) : query_cancel(in);
}

}  // namespace gpusim
