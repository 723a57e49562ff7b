// The arguments that a grouped GEMM is launched with. Those of each expert are made on the device.
#pragma once

#include "cuda/builder/collective.cuh"
#include "cuda/builder/scratch.cuh"

namespace blockfp8::cuda::builder {

template <int kIndex>
class GroupedGemm {
  using Parts = Collective<kIndex>;
  using ScaleConfig = typename Parts::ScaleConfig;

 public:
  using Kernel = typename Parts::Kernel;

  GroupedGemm(Arena& arena, int experts, const Projection& projection, const SlotRows& rows)
      : experts_(experts), projection_(projection), rows_(rows) {
    const auto take = [&](auto*&... arrays) {
      ((arrays = arena.take<std::remove_reference_t<decltype(*arrays)>>(experts)), ...);
    };
    take(shapes_, a_, b_, code_strides_, a_scales_, b_scales_, a_scale_layouts_, b_scale_layouts_,
         d_, d_strides_);
  }

  __device__ void describe(int64_t expert, int64_t first_slot, int slots) const {
    const int features = projection_.features, depth = projection_.depth();
    shapes_[expert] = {slots, features, depth};
    a_[expert] = reinterpret_cast<const Code*>(rows_.codes + first_slot * depth);
    b_[expert] = reinterpret_cast<const Code*>(projection_.weight_of(expert));
    cute::get<0>(code_strides_[expert]) = depth;
    a_scales_[expert] = rows_.scales + first_slot * projection_.groups;
    b_scales_[expert] = projection_.scales_of(expert);
    a_scale_layouts_[expert] = ScaleConfig::tile_atom_to_shape_SFA(shapes_[expert]);
    b_scale_layouts_[expert] = ScaleConfig::tile_atom_to_shape_SFB(shapes_[expert]);
    d_[expert] = reinterpret_cast<Output*>(rows_.products + first_slot * features);
    cute::get<0>(d_strides_[expert]) = features;
  }

  typename Kernel::Arguments arguments(const Device& device) const {
    typename Kernel::Arguments args{};
    args.mode = gemm::GemmUniversalMode::kGrouped;
    args.problem_shape = {experts_, shapes_, /*host_problem_shapes=*/nullptr};
    args.mainloop = {a_,        code_strides_,    b_,        code_strides_,
                     a_scales_, a_scale_layouts_, b_scales_, b_scale_layouts_};
    args.epilogue.ptr_D = d_;
    args.epilogue.dC = args.epilogue.dD = d_strides_;
    args.hw_info = {device.index, device.sm_count};
    return args;
  }

 private:
  int experts_;
  Projection projection_;
  SlotRows rows_;

  // Arrays with an element for each expert.
  cute::Shape<int, int, int>* shapes_;
  const Code **a_, **b_;
  typename Kernel::InternalStrideA* code_strides_;
  const float **a_scales_, **b_scales_;
  typename ScaleConfig::LayoutSFA* a_scale_layouts_;
  typename ScaleConfig::LayoutSFB* b_scale_layouts_;
  Output** d_;
  typename Kernel::InternalStrideD* d_strides_;
};

// Where everything of one call lies in its scratch memory.
template <int kIndex>
struct GroupedLayer {
  ExpertsScratch scratch;
  GroupedGemm<kIndex> gate_up, down;

  GroupedLayer(Arena& arena, const ExpertsProblem& p)
      : scratch(arena, p),
        gate_up(arena, p.experts, p.gate_up, scratch.gate_up),
        down(arena, p.experts, p.down, scratch.down) {}
};

}  // namespace blockfp8::cuda::builder
