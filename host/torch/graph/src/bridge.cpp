// Boxed calls into libtorch's dispatcher. bridge.rs mirrors each type and function.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include "guarded.h"

// Declared here because their headers include every operator, which triples the compile time.
namespace at::detail {
TORCH_API Tensor scalar_tensor_static(const Scalar&, std::optional<ScalarType>, std::optional<Device>);
}
namespace at::autocast {
TORCH_API bool is_autocast_enabled(DeviceType);
TORCH_API void set_autocast_enabled(DeviceType, bool);
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API void clear_cache();
}

namespace {

enum class Tag : uint32_t {
  None, Default, Tensor, Int, Float, Bool, Complex, String, Device, Wrapped,
  Tensors, OptionalTensors, Ints, Floats, Bools, Scalars, Strings,
};

struct Token {
  Tag tag;
  int64_t word;
  double real;
};

struct Autocast {
  bool enabled;
  int8_t cache;  // Negative: as it is.
  int8_t dtype;  // Likewise.
};

using Receive = void (*)(void* sink, Token token);

c10::IValue decode(const Token*& next, c10::Device device);

c10::IValue decode_list(c10::TypePtr element, int64_t length, const Token*& next, c10::Device device) {
  c10::impl::GenericList list(std::move(element));
  list.reserve(length);
  while (length-- > 0) list.push_back(decode(next, device));
  return list;
}

c10::IValue decode(const Token*& next, c10::Device device) {
  const Token& token = *next++;
  auto list = [&](c10::TypePtr element) {
    return decode_list(std::move(element), token.word, next, device);
  };
  switch (token.tag) {
    case Tag::Tensor: return *reinterpret_cast<const at::Tensor*>(token.word);
    case Tag::Int: return token.word;
    case Tag::Float: return token.real;
    case Tag::Bool: return token.word != 0;
    case Tag::Complex: return c10::complex<double>(token.real, c10::bit_cast<double>(token.word));
    case Tag::String: return reinterpret_cast<const char*>(token.word);
    case Tag::Device: return device;
    case Tag::Wrapped: {
      // Marked as a plain number, it leaves the result's type to the other operand, as in Python.
      c10::Scalar number = decode(next, device).toScalar();
      at::Tensor tensor = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
      tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
      return tensor;
    }
    case Tag::Tensors: return list(c10::TensorType::get());
    case Tag::OptionalTensors: return list(c10::OptionalType::ofTensor());
    case Tag::Ints: return list(c10::IntType::get());
    case Tag::Floats: return list(c10::FloatType::get());
    case Tag::Bools: return list(c10::BoolType::get());
    case Tag::Scalars: return list(c10::NumberType::get());
    case Tag::Strings: return list(c10::StringType::get());
    default: return {};
  }
}

void encode(c10::IValue value, Receive receive, void* sink) {
  if (value.isTensor() && value.toTensor().defined()) {
    auto* tensor = new at::Tensor(std::move(value).toTensor());
    receive(sink, {Tag::Tensor, reinterpret_cast<int64_t>(tensor), 0});
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) encode(item, receive, sink);
  } else if (value.isInt()) {
    receive(sink, {Tag::Int, value.toInt(), 0});
  } else if (value.isDouble()) {
    receive(sink, {Tag::Float, 0, value.toDouble()});
  } else if (value.isBool()) {
    receive(sink, {Tag::Bool, value.toBool(), 0});
  } else {
    TORCH_CHECK(value.isNone() || value.isTensor(), "its result is a ", value.tagKind());
    receive(sink, {Tag::None, 0, 0});
  }
}

}  // namespace

extern "C" {

// Leaves `found` null if there is no such operator. `description` gets the number of results, then
// a line for each parameter: name, type, fixed length, and flags for default, alias and write.
char* roundpen_graph_find(const char* name, const char* overload, void** found, char** description) {
  return guarded([&] {
    auto handle = c10::Dispatcher::singleton().findSchema({name, overload});
    if (!handle) return;
    std::string text = std::to_string(handle->schema().returns().size());
    for (const c10::Argument& parameter : handle->schema().arguments()) {
      const c10::AliasInfo* alias = parameter.alias_info();
      text += '\n' + parameter.name() + '\t' + parameter.real_type()->str() + '\t';
      text += std::to_string(parameter.N().value_or(0)) + '\t';
      if (parameter.default_value()) text += 'd';
      if (alias) text += alias->isWrite() ? "aw" : "a";
    }
    *found = new c10::OperatorHandle(*handle);
    *description = strdup(text.c_str());
  });
}

void roundpen_graph_release(void* op) {
  delete static_cast<c10::OperatorHandle*>(op);
}

char* roundpen_graph_call(const void* op, const Token* next, int32_t device, Receive receive, void* sink) {
  return guarded([&] {
    const auto& handle = *static_cast<const c10::OperatorHandle*>(op);
    const auto& parameters = handle.schema().arguments();
    std::vector<c10::IValue> stack;
    stack.reserve(parameters.size() + 1);
    for (const c10::Argument& parameter : parameters) {
      if (next->tag == Tag::Default) {
        ++next;
        stack.push_back(parameter.default_value().value());
      } else {
        stack.push_back(decode(next, device_of(device)));
      }
    }
    handle.callBoxed(stack);
    for (c10::IValue& result : stack) encode(std::move(result), receive, sink);
  });
}

// Exchanges this thread's autocast settings with `settings`, on the way into a region or out of it.
char* roundpen_graph_swap_autocast(int32_t device, Autocast* settings, bool entering) {
  return guarded([&] {
    using namespace at::autocast;
    c10::DeviceType type = device_of(device).type();
    Autocast old{is_autocast_enabled(type), is_autocast_cache_enabled(), int8_t(get_autocast_dtype(type))};
    set_autocast_enabled(type, settings->enabled);
    if (settings->cache >= 0) set_autocast_cache_enabled(settings->cache);
    if (settings->dtype >= 0) set_autocast_dtype(type, c10::ScalarType(settings->dtype));
    *settings = old;
    if (entering) {
      increment_nesting();
    } else if (decrement_nesting() == 0) {
      clear_cache();
    }
  });
}

void roundpen_graph_free(char* text) {
  free(text);
}

}
