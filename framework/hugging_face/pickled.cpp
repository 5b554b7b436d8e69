// torch.save pickles each tensor as a view of a storage, whose bytes lie outside the pickle. They are the records of a
// zip file or, before PyTorch 1.6, follow the pickle.
#include "rhea/framework/hugging_face/pickled.h"

#include <ATen/ATen.h>
#include <caffe2/serialize/inline_container.h>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/checkpoint/format/pickle.h"

namespace rhea {
namespace {

struct StoredView {
  std::string storage;  ///< Its key.
  at::ScalarType dtype;
  int64_t first;  ///< This and the strides count elements.
  Shape shape, strides;
};

struct StorageBytes {
  int64_t offset, count;
};

struct PickledFile {
  std::map<std::string, StoredView> views;
  std::map<std::string, StorageBytes> storages;
};

/// "torch.FloatStorage" for most dtypes, and "torch.float8_e4m3fn" for the newer ones.
at::ScalarType dtype_named(const std::string& name) {
  for (const auto dtype :
       {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kInt, at::kLong, at::kByte, at::kBool}) {
    if (name == str("torch.", dtype, "Storage")) return dtype;
  }
  if (name == "torch.float8_e4m3fn") return at::kFloat8_e4m3fn;
  throw InputError("it has a tensor of the type ", quote(name));
}

// _rebuild_tensor_v2(("storage", its class, its key, ...), first, shape, strides, ...); in v3, the dtype is the
// seventh.
StoredView view_of(const Pickle::Object& object) {
  const auto calls = [](const Pickle::Object& any, const std::string& name) {
    return any.function != nullptr && any.function->text == "torch._utils._rebuild_" + name;
  };
  const Pickle::Object& tensor =
      calls(object, "parameter") || calls(object, "parameter_with_state") ? object.argument(0) : object;
  if (!calls(tensor, "tensor_v2") && !calls(tensor, "tensor_v3"))
    throw InputError("its pickle holds something else than a dict of tensors");
  const Pickle::Object& storage = tensor.argument(0);
  return {storage.item(2).text, dtype_named((calls(tensor, "tensor_v3") ? tensor.argument(6) : storage.item(1)).text),
          tensor.argument(1).number, tensor.argument(2).numbers(), tensor.argument(3).numbers()};
}

std::map<std::string, StoredView> take_views(std::string_view& bytes) {
  const Pickle pickle(bytes);
  const Pickle::Object& dict = pickle.root();
  std::map<std::string, StoredView> views;
  for (size_t i = 0; i == 0 || i < dict.items.size(); i += 2) views[dict.item(i).text] = view_of(dict.item(i + 1));
  return views;
}

PickledFile read_zipped(const fs::path& path) {
  try {
    caffe2::serialize::PyTorchStreamReader archive(path.string());
    const auto [data, size] = archive.getRecord("data.pkl");
    std::string_view bytes(static_cast<const char*>(data.get()), size);
    PickledFile contents{take_views(bytes)};
    for (const auto& [name, view] : contents.views) {
      const std::string record = "data/" + view.storage;
      contents.storages[view.storage] = {static_cast<int64_t>(archive.getRecordOffset(record)),
                                         static_cast<int64_t>(archive.getRecordSize(record))};
    }
    return contents;
  } catch (const c10::Error&) {
    throw InputError("it is damaged, or is not a file of torch.save");
  }
}

// Five pickles: a magic number, a version, facts about the machine, the dict, and the storages' keys. Then each storage
// follows, as its number of elements and their bytes.
PickledFile read_unzipped(const File& file) {
  constexpr int64_t kMostHeaderBytes = 1 << 25;
  const std::string header = file.read(0, std::min(file.size(), kMostHeaderBytes));
  std::string_view bytes = header;
  for (int i = 0; i < 3; ++i) const Pickle skipped(bytes);
  PickledFile contents{take_views(bytes)};
  std::map<std::string, int64_t> widths;
  for (const auto& [name, view] : contents.views) widths[view.storage] = static_cast<int64_t>(elementSize(view.dtype));
  const Pickle keys(bytes);
  int64_t offset = std::ssize(header) - std::ssize(bytes);
  for (const Pickle::Object* key : keys.root().items) {
    constexpr int64_t kCountBytes = 8;
    const auto elements = read_at<int64_t>(file.read(offset, kCountBytes), 0);
    const int64_t count = std::clamp<int64_t>(elements, 0, file.size()) * widths[key->text];
    contents.storages[key->text] = {offset + kCountBytes, count};
    offset += kCountBytes + count;
  }
  if (offset > file.size()) throw InputError("it is cut short");
  return contents;
}

void require_inside(const std::string& name, const StoredView& view, const StorageBytes& storage) {
  const auto is_negative = [](int64_t number) { return number < 0; };
  bool fits = view.shape.size() == view.strides.size() && view.first >= 0 &&
              std::ranges::none_of(view.shape, is_negative) && std::ranges::none_of(view.strides, is_negative);
  auto last = static_cast<double>(view.first);
  for (size_t i = 0; fits && i < view.shape.size(); ++i)
    last += static_cast<double>(view.shape[i] - 1) * static_cast<double>(view.strides[i]);
  fits = fits && (last + 1) * static_cast<double>(elementSize(view.dtype)) <= static_cast<double>(storage.count);
  if (!fits) throw InputError("its tensor ", name, " does not lie inside its storage");
}

/// Reads the bytes from the box's first element to its last.
Tensor read_box(const File& file, const StoredView& view, const StorageBytes& storage, const Box& box) {
  if (box.numel() == 0) return at::empty(box.sizes, view.dtype);
  int64_t first = view.first;
  int64_t count = 1;
  for (size_t i = 0; i < view.strides.size(); ++i) {
    first += box.offsets[i] * view.strides[i];
    count += (box.sizes[i] - 1) * view.strides[i];
  }
  const Tensor stretch = at::empty({count}, view.dtype);
  file.read(storage.offset + first * stretch.element_size(),
            {static_cast<char*>(stretch.data_ptr()), stretch.nbytes()});
  return stretch.as_strided(box.sizes, view.strides);
}

}  // namespace

std::map<std::string, HfWeights::Source> read_pickled(const fs::path& path) {
  const auto file = std::make_shared<File>(File::open(path));
  return naming_source(path, [&] {
    PickledFile contents = file->read(0, 2) == "PK" ? read_zipped(path) : read_unzipped(*file);
    std::map<std::string, HfWeights::Source> sources;
    for (const auto& [name, view] : contents.views) {
      const StorageBytes storage = contents.storages[view.storage];
      require_inside(name, view, storage);
      sources[name] = {str(path.string(), ": ", name), type_of(view.dtype, {}).dtype, view.shape,
                       [file, own = view, storage](const Box& box) { return read_box(*file, own, storage, box); }};
    }
    return sources;
  });
}

}  // namespace rhea
