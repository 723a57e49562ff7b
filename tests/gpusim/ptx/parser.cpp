// Parses one kernel. A function that it calls is copied in, with its parameters in local memory.
#include <algorithm>
#include <deque>

#include "ptx/module.h"

namespace gpusim {
namespace {

using std::string;
using std::string_view;

constexpr const char* kReturnLabel = "<return>";

std::vector<Variable> read_signature(Tokens& in) {
  std::vector<Variable> parameters;
  if (!in.take("(")) return parameters;
  for (; !in.take(")"); in.take(",")) parameters.push_back(read_declaration(in));
  return parameters;
}

class Parser {
 public:
  Parser(const Module& module, Kernel& kernel) : module_(module), kernel_(kernel) { constant(0); }

  void entry(string_view text) {
    Tokens in(text);
    Scope& scope = scopes_.emplace_back();
    in.next();
    for (const Variable& parameter : read_signature(in)) {
      const size_t offset = round_up(kernel_.argument_bytes, parameter.alignment);
      kernel_.parameters.push_back({offset, parameter.bytes});
      kernel_.argument_bytes = offset + parameter.bytes;
      scope.names[parameter.name] = {.reg = constant(u64(kernel_.arguments + offset))};
    }
    while (in.peek() != "{") launch_bound(in);
    body(in, scope, /*is_called=*/false);
    kernel_.code.emplace_back().flow = Instruction::kExit;
    for (const auto& [index, from, label] : jumps_) {
      const Scope* at = from;
      while (at && !at->labels.contains(label)) at = at->outer;
      if (!at) throw Fault("there is no label " + label);
      kernel_.code[index].targets.push_back(at->labels.at(label));
    }
  }

 private:
  struct Scope {
    Scope* outer = nullptr;
    std::map<string, Operand> names;
    // The type of each register, or of numbered ones as "%r<". One gets its place when it is used.
    std::map<string, string> register_types;
    std::map<string, int> labels;
  };
  struct Jump {
    size_t index;
    Scope* scope;
    string label;
  };

  void launch_bound(Tokens& in) {
    const string_view directive = in.next();
    Triple sizes = {1, 1, 1};
    for (int axis = 0; in.is_at_number(); in.take(",")) sizes.at(axis++) = read_number(in);
    if (directive == ".maxntid" || directive == ".reqntid") kernel_.max_threads = volume(sizes);
    if (directive == ".reqntid") kernel_.required_block = sizes;
    if (directive == ".reqnctapercluster") kernel_.required_cluster = sizes;
  }

  int constant(u64 value) {
    const auto [place, is_new] = constants_.try_emplace(value, ~int(kernel_.constants.size()));
    if (is_new) std::ranges::fill(kernel_.constants.emplace_back().of, value);
    return place->second;
  }

  Operand new_register(const string& type) {
    const Operand made{.reg = kernel_.registers, .is_predicate = type == "pred"};
    kernel_.registers += type == "b128" ? 2 : 1;
    return made;
  }

  Operand special(const string& name, u32 offset = 0) {
    kernel_.specials.push_back({kernel_.registers, name, offset});
    return new_register("b64");
  }

  // Gives a variable room in its space, and returns its address.
  Operand place(const Variable& variable) {
    if (variable.storage) return {.reg = constant(u64(variable.storage))};
    if (variable.space != "shared") {
      const size_t offset = round_up(kernel_.local_bytes, variable.alignment);
      kernel_.local_bytes = offset + variable.bytes;
      return {.reg = constant(offset), .is_local = true};
    }
    if (!variable.bytes) {
      kernel_.dynamic_alignment = std::max<u32>(kernel_.dynamic_alignment, variable.alignment);
      return special("dynamic");
    }
    const u32 offset = round_up(kernel_.static_shared, variable.alignment);
    kernel_.static_shared = offset + variable.bytes;
    return special("static", offset);
  }

  Operand named(Scope& scope, const string& name) {
    const string stem = name.substr(0, name.find_last_not_of("0123456789") + 1) + "<";
    for (Scope* at = &scope; at; at = at->outer) {
      if (const auto found = at->names.find(name); found != at->names.end()) return found->second;
      for (const string& key : {name, stem}) {
        const auto type = at->register_types.find(key);
        if (type != at->register_types.end()) return at->names[name] = new_register(type->second);
      }
    }
    if (const auto found = globals_.find(name); found != globals_.end()) return found->second;
    if (module_.variables.contains(name)) return globals_[name] = place(module_.variables.at(name));
    if (name == "WARP_SZ") return {.reg = constant(kWarpSize)};
    if (name == "_") return globals_[name] = new_register("b128");
    if (name[0] != '%') throw Fault("nothing is named " + name);
    return globals_[name] = special(name);
  }

  Operand operand(Tokens& in, Scope& scope, bool is_double = false) {
    Operand result;
    if (in.take("{")) {
      for (; !in.take("}"); in.take(",")) result.parts.push_back(operand(in, scope, is_double));
      result.is_list = true;
      result.reg = result.parts.at(0).reg;
    } else if (in.take("[")) {
      result = operand(in, scope);
      result.is_address = true;
      if (in.take(",")) result.parts = operand(in, scope).parts;
      in.take("]");
    } else if (in.is_at_number()) {
      u64 value = read_number(in, is_double);
      while (in.take("+")) value += read_number(in);
      result.reg = constant(value);
    } else {
      const bool is_negated = in.take("!");
      result = named(scope, string(in.next()));
      result.is_negated = is_negated;
      while (in.take("+") || in.peek() == "-") result.offset += read_number(in);
      if (in.take("|")) result.parts = {operand(in, scope)};
    }
    return result;
  }

  void declare_registers(Tokens& in, Scope& scope) {
    string type;
    while (in.peek().starts_with(".")) type = split_at_dots(in.next()).back();
    do {
      string name(in.next());
      if (in.take("<")) {
        name += "<";
        in.skip_past(">");
      }
      scope.register_types[name] = type;
      scope.names.erase(name);
    } while (in.take(","));
  }

  void body(Tokens& in, Scope& outer, bool is_called) {
    Scope& scope = scopes_.emplace_back(Scope{.outer = &outer});
    in.skip_past("{");
    while (!in.take("}")) {
      const string_view first = in.peek();
      require(!first.empty(), "the PTX ends inside a function");
      if (first == "{") {
        body(in, scope, is_called);
      } else if (first.starts_with(".reg")) {
        declare_registers(in, scope);
      } else if (first == ".pragma") {
        in.skip_past(";");
      } else if (first.starts_with(".")) {
        const Variable variable = read_declaration(in);
        scope.names[variable.name] = place(variable);
      } else if (!in.take(";")) {
        statement(in, scope, is_called);
      }
    }
  }

  void label(Tokens& in, Scope& scope, const string& name) {
    scope.labels[name] = kernel_.code.size();
    if (!in.take(".branchtargets")) return;
    for (; !in.take(";"); in.take(",")) jump_tables_[name].emplace_back(in.next());
  }

  void statement(Tokens& in, Scope& scope, bool is_called) {
    const char* start = in.peek().data();
    Instruction made;
    if (in.take("@")) {
      const Operand guard = operand(in, scope);
      made.is_guarded = true;
      made.guard = guard.reg;
      made.is_guard_negated = guard.is_negated;
    }
    const string word(in.next());
    if (in.take(":")) return label(in, scope, word);

    made.words = split_at_dots(word);
    const string name = made.words.at(0);
    const size_t index = kernel_.code.size();
    if (name == "call") {
      if (inline_call(in, scope, made)) return;
    } else if (name == "bra" || (name == "ret" && is_called)) {
      made.flow = Instruction::kBranch;
      jumps_.push_back({index, &scope, name == "bra" ? string(in.next()) : kReturnLabel});
    } else if (name == "brx") {
      made.flow = Instruction::kSwitch;
      made.operands = {operand(in, scope)};
      in.take(",");
      for (const string& to : jump_tables_[string(in.next())])
        jumps_.push_back({index, &scope, to});
    } else if (name == "ret" || name == "exit") {
      made.flow = Instruction::kExit;
    } else {
      const bool is_double = made.has("f64");
      for (; in.peek() != ";"; in.take(",")) made.operands.push_back(operand(in, scope, is_double));
    }
    made.text.assign(start, std::min<size_t>(in.peek().data() - start, 160));
    kernel_.lets_dependents_start |= made.has("launch_dependents");
    kernel_.code.push_back(std::move(made));
  }

  // False for a function that is not in the module, such as vprintf: the call stays an instruction.
  bool inline_call(Tokens& in, Scope& scope, Instruction& call) {
    std::vector<Operand> actual;
    string name;
    while (in.peek() != ";") {
      if (in.take("(") || in.take(")") || in.take(",")) continue;
      const string token(in.next());
      if (token.starts_with("param") || token.starts_with("retval")) {
        actual.push_back(named(scope, token));
      } else if (name.empty()) {
        name = token;
      }
    }
    if (!module_.functions.contains(name) || call.is_guarded) {
      call.words.push_back(name);
      return false;
    }
    Tokens callee(module_.functions.at(name));
    std::vector<Variable> formal = read_signature(callee);
    callee.next();
    std::ranges::copy(read_signature(callee), back_inserter(formal));
    Scope& inner = scopes_.emplace_back();
    for (size_t i = 0; i < formal.size(); ++i) inner.names[formal[i].name] = actual.at(i);
    body(callee, inner, /*is_called=*/true);
    inner.labels[kReturnLabel] = kernel_.code.size();
    return true;
  }

  const Module& module_;
  Kernel& kernel_;
  std::deque<Scope> scopes_;
  std::vector<Jump> jumps_;
  std::map<u64, int> constants_;
  std::map<string, Operand> globals_;
  std::map<string, std::vector<string>> jump_tables_;
};

}  // namespace

std::unique_ptr<Kernel> parse_kernel(const Module& module, const string& name) {
  auto kernel = std::make_unique<Kernel>();
  kernel->name = name;
  Parser(module, *kernel).entry(module.functions.at(name));
  return kernel;
}

}  // namespace gpusim
