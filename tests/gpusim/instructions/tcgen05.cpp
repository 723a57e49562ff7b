// The tensor cores of sm100, and the tensor memory in which their sums lie.
#include <cstring>
#include <optional>

#include "instructions/floats.h"
#include "instructions/matrices.h"
#include "machine/mbarrier.h"

namespace gpusim {
namespace {

using std::string;

constexpr u32 kLanes = 128, kColumns = 512, kColumnsPerRun = 32;

// An address has a lane in its upper half, and a column in its lower.
u32& cell(Block& block, u32 address, u32 lanes_on, u32 columns_on) {
  const u32 lane = (address >> 16) + lanes_on, column = u16(address) + columns_on;
  require(lane < kLanes && column < kColumns && block.tensor_columns[column / kColumnsPerRun],
          "tensor memory that is not allocated");
  return block.tensor_memory[kColumns * lane + column];
}

Action allocation(const Instruction& in) {
  return whole_warp([&in, frees = in.has("dealloc")](Warp& w) {
    Block& block = *w.block;
    block.tensor_memory.resize(kLanes * kColumns, ~0u);
    auto& taken = block.tensor_columns;
    const u32 runs = u32(w[in.reg(1)][0]) / kColumnsPerRun;
    const auto first = frees ? taken.begin() + u16(w[in.reg(0)][0]) / kColumnsPerRun
                             : std::search_n(taken.begin(), taken.end(), runs, false);
    require(std::has_single_bit(runs) && runs <= taken.end() - first,
            "tensor memory is full, or the size is no power of two");
    std::fill_n(first, runs, !frees);
    const u32 address = kColumnsPerRun * (first - taken.begin());
    if (!frees) memcpy(block.shared(w.address(in.operands[0], 0), 4, 4), &address, 4);
    ++progress;
  });
}

Action load_or_store(const Instruction& in) {
  const bool stores = in.has("st");
  const string shapes[] = {"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"};
  const size_t shape = std::ranges::find_first_of(shapes, in.words) - shapes;
  const std::vector<int> regs = (stores ? in.operands.back() : in.operands[0]).regs();
  return whole_warp([=, &in](Warp& w) {
    const u32 address = w.address(in.operands[!stores], 0), split = w[in.reg(stores ? 1 : 2)][0];
    require(address >> 21 == w.index % 4, "a warp reaches only its own quarter of tensor memory");
    for (u32 i = 0; i < regs.size(); ++i) {
      for (u32 l = 0; l < kWarpSize; ++l) {
        const std::pair<u32, u32> places[] = {
            {l, i},
            {l / 4 + 8 * (l % 2), 2 * i + l / 2 % 2},
            {l / 4 + 8 * (i % 2), 4 * (i / 2) + l % 4},
            {l / 4 + 8 * (i / 2 % 2), 8 * (i / 4) + 2 * (l % 4) + i % 2},
            {l % 16, i + l / 16 * split}};
        u32& value = cell(*w.block, address, places[shape].first, places[shape].second);
        if (stores) {
          value = w[regs[i]][l];
        } else {
          w[regs[i]][l] = value;
        }
      }
    }
  });
}

Element element_of(const string& kind, u32 code) {
  if (kind == "tf32") return Element(kind);
  require(code < 2, "the simulator lacks this element type");
  if (kind == "i8") return Element(code ? "s8" : "u8");
  return Element(kind == "f16" ? (code ? "bf16" : "f16") : code ? "e5m2" : "e4m3");
}

// One tcgen05.mma. A pair of blocks each have half of A's rows and half of B's.
struct Product {
  std::vector<Block*> blocks;
  u32 to, format;  // the second is the instruction's descriptor
  u64 a, b;
  Element of_a, of_b;
  bool is_a_in_tensor_memory, adds, as_integers;
  // For a block-scaled product, the addresses of A's scales and of B's.
  std::optional<std::array<u32, 2>> scales;

  u32 rows() const { return (format >> 24 & 31) * 16 / blocks.size(); }
  u32 columns() const { return (format >> 17 & 63) * 8; }
  // With 64 rows, one block uses half of each warp's lanes, and a pair folds the columns in two.
  u32 lane_of(u32 row) const {
    return rows() == 64 && blocks.size() == 1 ? row / 16 * 32 + row % 16 : row;
  }
  u32 width() const { return rows() == 64 && blocks.size() == 2 ? columns() / 2 : columns(); }

  // B, and then each block's A unless that is in tensor memory.
  std::vector<Rows> read_shared() const {
    std::vector<Rows> operands(1);
    for (Block* block : blocks) {
      const Rows part =
          SharedMatrix(b, of_b, format >> 16 & 1).read(*block, 0, columns() / blocks.size());
      operands[0].insert(operands[0].end(), part.begin(), part.end());
      if (is_a_in_tensor_memory) continue;
      operands.push_back(SharedMatrix(a, of_a, format >> 15 & 1).read(*block, 0, rows()));
    }
    return operands;
  }

  Rows read_tensor_memory(Block& block) const {
    Rows left(kRowBytes * rows());
    for (u32 word = 0; word < 8 * rows(); ++word) {
      memcpy(&left[4 * word], &cell(block, a, lane_of(word / 8), word % 8), 4);
    }
    return left;
  }

  // As it finishes, the operands that it was issued on must still be in place.
  Work issue() const {
    require((rows() == 64 || rows() == 128) && columns() && columns() <= 256,
            "a bad shape of product");
    return [*this, operands = read_shared()] {
      require(read_shared() == operands,
              "a race: shared memory changed while tcgen05 was reading it");
      finish(operands);
    };
  }

  // Each 32 rows' scales take a column, and every quarter of the lanes needs its own copy of them.
  void apply_block_scales(Block& block, float* terms) const {
    const auto scale = [&](int side, u32 quarter, u32 row) {
      const u32 byte = format >> (side ? 4 : 29) & 3;
      // An address's two highest bits may name the byte too, and are no part of the lane.
      const u32 address = (*scales)[side] << 2 >> 2;
      return decode_e8m0(cell(block, address, 32 * quarter + row % 32, row / 32) >> 8 * byte);
    };
    std::vector<double> of_columns(columns());
    for (u32 m = 0; m < rows(); ++m) {
      for (u32 n = 0; n < columns() && m % 32 == 0; ++n) of_columns[n] = scale(1, m / 32, n);
      const double of_row = scale(0, m / 32, m);
      for (const double of_column : of_columns) *terms++ *= of_row * of_column;
    }
  }

  void finish(const std::vector<Rows>& operands) const {
    for (size_t index = 0; index < blocks.size(); ++index) {
      Block* block = blocks[index];
      const Rows left = is_a_in_tensor_memory ? read_tensor_memory(*block) : operands[1 + index];
      block->has_multiplied = true;
      float* terms = multiply(left, of_a, operands[0], of_b);
      if (scales) apply_block_scales(*block, terms);
      for (u32 m = 0, height = rows(), run = width(); m < height; ++m) {
        for (u32 first = 0; first < columns(); first += run) {
          const u32 lane = lane_of(m) + (first ? 64 : 0);
          for (u32 n = 0; n < run; ++n) {
            u32& sum = cell(*block, to, lane, n);
            const u32 before = adds ? sum : 0;
            sum = as_integers ? before + int(*terms++) : bits_of(as_float(before) + *terms++);
          }
        }
      }
    }
  }
};

Action product(const Instruction& in) {
  const string kind = in.after("kind::");
  const bool has_lane_mask = in.operands[4].is_list;
  const bool is_scaled = in.has("block_scale");
  if (is_scaled != (kind == "mxf8f6f4") || (is_scaled && in.has("cta_group::2"))) return {};
  // With a further operand, it would scale the sums first.
  if (in.operands.size() > 5u + has_lane_mask + 2 * is_scaled) return {};
  return each_lane([=, &in, is_of_pair = in.has("cta_group::2")](Warp& w, int l) {
    const u32 format = w[in.reg(3)][l];
    constexpr u32 kSparse = 1 << 2, kSaturating = 1 << 3, kNegated = 3 << 13, kShifted = 3u << 30;
    constexpr u32 kE8m0 = 1 << 23, kDeeper = 1u << 31;
    const bool is_known =
        is_scaled ? format & kE8m0 && !(format & kDeeper) && (format >> 24 & 31) == 128 / 16
                  : (format >> 4 & 3) == (kind == "i8" ? 2 : 1) && !(format & kShifted);
    require(is_known && !(format & (kSparse | kSaturating | kNegated)),
            "the simulator lacks this kind of product");
    std::optional<std::array<u32, 2>> scales;
    if (is_scaled) scales = {u32(w.address(in.operands[4], l)), u32(w.address(in.operands[5], l))};
    for (const Operand& disabled : in.operands[4].parts) {
      require(!u32(w[disabled.reg][l]), "the simulator lacks masks of output lanes");
    }
    Cluster& cluster = *w.block->cluster;
    std::vector blocks{w.block};
    if (is_of_pair)
      blocks = {&cluster.block_of_rank(w.block->rank & ~1),
                &cluster.block_of_rank(w.block->rank | 1)};
    const Product product{.blocks = blocks,
                          .to = u32(w.address(in.operands[0], l)),
                          .format = format,
                          .a = w.address(in.operands[1], l),
                          .b = w[in.reg(2)][l],
                          .of_a = element_of(kind, format >> 7 & 7),
                          .of_b = element_of(kind, format >> 10 & 7),
                          .is_a_in_tensor_memory = in.operands[1].is_address,
                          .adds = w.holds(in.operands.back(), l),
                          .as_integers = kind == "i8",
                          .scales = scales};
    cluster.tensor_products.push_back(product.issue());
    ++progress;
  });
}

// Copies 32 rows of 16 bytes to each quarter of the lanes, in its turn among the products.
Action copy_to_each_quarter(const Instruction& in) {
  if (!in.has("32x128b") || !in.has("warpx4") || !in.has("cta_group::1")) return {};
  return each_lane([&in](Warp& w, int l) {
    const u64 descriptor = w[in.reg(1)][l];
    require(descriptor >> 49 == 0, "the simulator lacks swizzled copies to tensor memory");
    Block& block = *w.block;
    const auto read = [&block, descriptor] {
      const u32 start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
      std::array<std::array<u32, 4>, 32> rows;
      for (u32 row = 0; row < rows.size(); ++row) {
        memcpy(&rows[row], block.shared(start + row / 8 * stride + row % 8 * 16, 16, 16), 16);
      }
      return rows;
    };
    block.cluster->tensor_products.push_back(
        [=, &block, rows = read(), to = u32(w.address(in.operands[0], l))] {
          require(read() == rows, "a race: shared memory changed while tcgen05 was reading it");
          for (u32 lane = 0; lane < kLanes; ++lane) {
            for (u32 column = 0; column < 4; ++column)
              cell(block, to, lane, column) = rows[lane % 32][column];
          }
        });
    ++progress;
  });
}

// The mbarrier gets an arrival once the products so far have finished.
Action commit(const Instruction& in) {
  return each_lane([&in, is_multicast = in.has("multicast::cluster")](Warp& w, int l) {
    const u32 barrier = w.address(in.operands[0], l);
    const Mask receivers = is_multicast ? u16(w[in.reg(1)][l]) : 1u << rank_of(barrier);
    Cluster& cluster = *w.block->cluster;
    cluster.tensor_products.push_back([=, &cluster] {
      for (int rank : SetBits{receivers})
        Mbarrier::at(cluster.block_of_rank(rank), barrier).arrive();
    });
    ++progress;
  });
}

}  // namespace

Action decode_tcgen05(const Instruction& in) {
  const string& verb = in.words[1];
  if (verb == "alloc" || verb == "dealloc") return allocation(in);
  if (verb == "ld" || verb == "st") return load_or_store(in);
  if (verb == "mma") return product(in);
  if (verb == "cp") return copy_to_each_quarter(in);
  if (verb == "commit") return commit(in);
  return no_effect;  // fences, and waits for loads and stores, which have finished at once
}

}  // namespace gpusim
