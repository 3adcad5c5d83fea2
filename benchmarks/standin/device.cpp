// An accelerator that lives in host memory. Every op is the CPU's kernel, called on the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <regex>

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;

const c10::Device kHost(c10::kCPU), kDevice(c10::kPrivateUse1, 0);
std::atomic<bool> is_dead = false, has_fp64 = true;
at::Generator generator = at::detail::createCPUGenerator();

// The bytes of `storage`, labelled as lying on `device`. They live as long as either storage does.
c10::DataPtr relabelled(const Storage& storage, c10::Device device) {
  return {storage.mutable_data(), new Storage(storage), [](void* kept) { delete static_cast<Storage*>(kept); }, device};
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return relabelled(Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()), kDevice);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
} allocator;

// One op's trip to the host and back. Views, `set_` and `resize_` work since each storage is paired with its twin.
class Trip {
 public:
  Tensor to_host(const Tensor& tensor) {
    for (auto& [ours, twin] : tensors_)
      if (ours.is_same(tensor)) return twin;
    return tensors_.emplace_back(tensor, shaped_as(tensor, to_host(tensor.storage()))).second;
  }

  Storage to_host(const Storage& storage) {
    for (auto& [ours, twin] : storages_)
      if (ours.is_alias_of(storage)) return twin;
    return storages_.emplace_back(storage, twin_of(storage, kHost)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [ours, twin] : tensors_)
      if (twin.is_same(tensor)) return ours;
    TORCH_CHECK_TYPE(has_fp64 || tensor.scalar_type() != at::kDouble, "the stand-in device does not support float64");
    return tensor.defined() ? shaped_as(tensor, to_device(tensor.storage())) : tensor;
  }

  // The op may have grown an argument, or given it another storage.
  void write_back() {
    for (auto& [ours, twin] : storages_) {
      if (ours.data() == twin.data()) continue;
      ours.set_data_ptr_noswap(relabelled(twin, kDevice));
      ours.set_nbytes(twin.nbytes());
    }
    for (auto& [ours, twin] : tensors_) {
      Storage storage = to_device(twin.storage());
      if (storage.is_alias_of(ours.storage()) && ours.sizes() == twin.sizes() && ours.strides() == twin.strides() &&
          ours.storage_offset() == twin.storage_offset())
        continue;
      ours.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      ours.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
  }

 private:
  Storage to_device(const Storage& storage) {
    for (auto& [ours, twin] : storages_)
      if (twin.is_alias_of(storage)) return ours;
    return storages_.emplace_back(twin_of(storage, kDevice), storage).first;
  }

  static Storage twin_of(const Storage& storage, c10::Device device) {
    c10::Allocator* own = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
    return Storage(Storage::use_byte_size_t(), storage.nbytes(), relabelled(storage, device), own, true);
  }

  static Tensor shaped_as(const Tensor& model, Storage storage) {
    c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1);
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<Storage, Storage>> storages_;
};

template <typename Change>
IValue with_each_tensor(const IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t index = 0; index < items.size(); index++) items.set(index, with_each_tensor(items.get(index), change));
  return items;
}

// The CPU's kernels draw from the CPU's generator, so the two trade states for the length of an op.
struct OwnGenerator {
  OwnGenerator() { trade(); }
  ~OwnGenerator() { trade(); }
  static void trade() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

void require_alive() { TORCH_CHECK(!is_dead, "device-side assert triggered"); }

// What the CPU finds in a tensor's values, a GPU finds only inside its kernel.
bool is_an_assert(const std::string& op, const std::string& message) {
  static const std::regex ops("index|gather|scatter|take|put|nll_loss|embedding|binary_cross|multinomial|margin");
  static const std::regex values("out of bounds|out of range|between 0 and 1|probability tensor|valid range");
  static const std::regex shapes("Dimension out of range|with size 0");
  return std::regex_search(op, ops) && std::regex_search(message, values) && !std::regex_search(message, shapes);
}

void on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_alive();
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                    c10::autocast_dispatch_keyset);
  const auto& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  Trip trip;
  for (size_t index = 0; index < parameters.size(); index++) {
    IValue& value = (*stack)[first + index];
    const auto& parameter = parameters[index];
    const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    const bool are_indices = parameter.name() == "indices" && value.isList();
    if (value.isDevice()) value = kHost;
    if (value.isStorage()) value = trip.to_host(value.toStorage());
    value = with_each_tensor(value, [&](const Tensor& tensor) {
      if (tensor.defined() && !tensor.is_cpu()) return trip.to_host(tensor);
      TORCH_CHECK(!tensor.defined() || are_indices || (tensor.dim() == 0 && !is_written),
                  "Expected all tensors to be on the same device, but ", parameter.name(), " of ", op.schema().name(),
                  " is on the cpu");
      return tensor;
    });
  }
  try {
    std::optional<OwnGenerator> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    is_dead = is_an_assert(op.schema().name(), error.msg());
    require_alive();
    throw;
  }
  trip.write_back();
  for (size_t index = first; index < stack->size(); index++)
    (*stack)[index] = with_each_tensor((*stack)[index], [&](const Tensor& tensor) { return trip.to_device(tensor); });
}

Tensor copy_between(const Tensor& source, const Tensor& target, bool) {
  require_alive();
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  Trip trip;
  (target.is_cpu() ? target : trip.to_host(target)).copy_(source.is_cpu() ? source : trip.to_host(source));
  return target;
}

void in_autocast_dtype(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  const auto dtype = at::autocast::get_autocast_dtype(c10::kPrivateUse1);
  for (size_t index = stack->size() - op.schema().arguments().size(); index < stack->size(); index++)
    (*stack)[index] = with_each_tensor(
        (*stack)[index], [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, c10::kPrivateUse1); });
  op.callBoxed(stack);
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { require_alive(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(standin, library) {
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  library.def("revive", []() -> bool { return is_dead.exchange(false); });
  library.def("set_fp64", [](bool has) { has_fp64 = has; });
  library.def("random_state", []() { return generator.get_state(); });
  library.def("set_random_state", [](const Tensor& state) { generator.set_state(state); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {"linear", "mm", "bmm", "addmm", "matmul", "conv1d", "conv2d", "scaled_dot_product_attention"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&in_autocast_dtype>());
}

// The host's copy resolves these lazy flags. To resolve them first would take another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy_between);
  // An op's generic kernel would come before the fallback, and is often another algorithm than the CPU's.
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    const bool is_convolution = name.name == "aten::convolution" || name.name == "aten::convolution_backward";
    if (op && name.name.starts_with("aten::") && (is_convolution || op->hasKernelForDispatchKey(DispatchKey::CPU)) &&
        !op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&on_the_host>());
  }
}
