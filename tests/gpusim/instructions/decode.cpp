// Every opcode that the simulator has, with the qualifiers that it heeds or may rightly pass over.
// Any other word in an instruction is an error, so that nothing is ever run as something else.
#include "instructions/decode.h"

#include <algorithm>
#include <iterator>
#include <regex>
#include <sstream>

namespace gpusim {
namespace {

using std::string;
using Decoder = Action (*)(const Instruction&);

// Every store is visible at once, there are no caches, and a thread has any number of registers.
Action decode_hint(const Instruction&) { return no_effect; }

Action decode_sleep(const Instruction&) {
  return [](Warp&, Mask) { return kYield; };
}

Action decode_trap(const Instruction&) { throw Fault("the kernel trapped"); }

// The functions that a module has are inlined by now. Kernels print only to report an error.
Action decode_call(const Instruction& in) {
  throw Fault(in.has("vprintf") ? "the kernel reported an error" : "the kernel's assertion failed");
}

struct Family {
  const char* opcodes;
  Decoder decoder;
  string qualifiers;  // as regular expressions; types need no listing
};

const string kSpaces = " global shared(::cta|::cluster)? local const param(::entry|::func)? ";
const string kOrder = " weak relaxed acquire release acq_rel sc volatile cta cluster gpu sys ";
const string kCaching = " ca cg cs lu cv wb wt nc L[12]::\\w+ ";
const string kRounding = " rn rz rm rp ftz sat ";
const string kShape = " m\\d+n\\d+(k\\d+)? sync aligned ";

const Family kFamilies[] = {
    {"add sub mul mad addc subc madc", decode_arithmetic, kRounding + "lo hi wide cc"},
    {"div rem neg abs min max", decode_arithmetic, kRounding + "approx full NaN abs relu"},
    {"shl shr popc clz brev bfind bfe bfi", decode_arithmetic, "shiftamt"},
    {"setp set", decode_arithmetic, "(eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan and or xor ftz"},
    {"fma rcp sqrt rsqrt ex2 lg2 sin cos tanh copysign", decode_real, kRounding + "approx relu"},
    {"testp", decode_real, "finite infinite number notanumber normal subnormal"},
    {"and or xor not selp prmt lop3 dp4a", decode_bitwise, ""},
    {"shf", decode_bitwise, "l r wrap clamp"},
    {"mov", decode_move, ""},
    {"cvt", decode_conversion, kRounding + "rna rni rzi rmi rpi satfinite relu"},
    {"cvta isspacep mapa", decode_address, kSpaces + "to"},
    {"ld ldu st", decode_load_store, kSpaces + kOrder + kCaching + "v[248]"},
    {"ldmatrix stmatrix", decode_matrix_move, kSpaces + "sync aligned m8n8 x[124] trans"},
    {"atom red", decode_atomic,
     kSpaces + kOrder + kCaching + "v[248] noftz add and or xor exch cas inc min max"},
    {"bar barrier", decode_barrier, kOrder + "sync arrive wait red aligned warp popc and or"},
    {"mbarrier", decode_mbarrier,
     kSpaces + kOrder + "init inval arrive expect_tx complete_tx try_wait test_wait parity"},
    {"griddepcontrol", decode_grid_dependency, "wait launch_dependents"},
    {"shfl vote redux match elect activemask", decode_warp_collective,
     "sync up down bfly idx all any uni ballot add min max and or xor abs NaN"},
    {"cp", decode_async_copy,
     kSpaces + kCaching +
         "async commit_group wait_group wait_all read mbarrier arrive noinc bulk tensor [1-5]d "
         "tile "
         "prefetch L2 bulk_group mbarrier::complete_tx::bytes multicast::cluster cta_group::[12]"},
    {"tensormap", decode_tensor_map,
     kSpaces + kOrder +
         "replace tile b1024 global_(address|dim|stride) cp_fenceproxy tensormap::generic sync "
         "aligned"},
    {"clusterlaunchcontrol", decode_launch_control,
     kSpaces + "try_cancel async mbarrier::complete_tx::bytes multicast::cluster::all "
               "query_cancel is_canceled get_first_ctaid(::[xyz])? v4"},
    {"mma", decode_mma,
     kShape + "row col kind::(mx)?f8f6f4 satfinite block_scale scale_vec::1X ue8m0"},
    {"wgmma", decode_wgmma, kShape + "mma_async fence commit_group wait_group satfinite"},
    {"tcgen05", decode_tcgen05,
     kSpaces + "sync aligned alloc dealloc relinquish_alloc_permit cta_group::[12] ld st x\\d+ "
               "32x32b 16x(64|128|256)b 16x32bx2 wait::(ld|st) fence::\\w+ mma "
               "kind::(f16|tf32|(mx)?f8f6f4|i8) block_scale cp 32x128b warpx4 commit "
               "mbarrier::arrive::one multicast::cluster"},
    {"fence membar prefetch prefetchu createpolicy setmaxnreg", decode_hint, ".+"},
    {"nanosleep", decode_sleep, ""},
    {"trap brkpt", decode_trap, ""},
    {"call", decode_call, "uni vprintf __assertfail"},
};

std::vector<string> words_of(const string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<string>(stream), {}};
}

struct Opcode {
  Decoder decoder;
  std::regex qualifiers;
};

std::map<string, Opcode> index_opcodes() {
  std::map<string, Opcode> opcodes;
  for (const Family& family : kFamilies) {
    string any;
    for (const string& qualifier : words_of(family.qualifiers)) any += "|" + qualifier;
    const std::regex qualifiers(any);
    for (const string& name : words_of(family.opcodes))
      opcodes[name] = {family.decoder, qualifiers};
  }
  return opcodes;
}

}  // namespace

Action decode(const Instruction& in) {
  static const std::map<string, Opcode> opcodes = index_opcodes();
  const auto found = opcodes.find(in.name());
  require(found != opcodes.end(), "the simulator lacks this instruction");
  for (size_t i = 1; i < in.words.size(); ++i) {
    if (bytes_of(in.words[i]) || std::regex_match(in.words[i], found->second.qualifiers)) continue;
    throw Fault("the simulator lacks ." + in.words[i] + " in this instruction");
  }
  const Action action = found->second.decoder(in);
  require(bool(action), "the simulator lacks this form of the instruction");
  return action;
}

Space space_of(const Instruction& in) {
  for (const string& word : in.words) {
    if (word == "global") return kGlobal;
    if (word == "shared" || word == "shared::cta") return kShared;
    if (word == "shared::cluster") return kClusterShared;
    if (word == "local") return kLocal;
    if (word == "const") return kConstant;
    if (word.starts_with("param")) {
      return std::ranges::any_of(in.operands, &Operand::is_local) ? kLocal : kConstant;
    }
  }
  return kGeneric;
}

}  // namespace gpusim
