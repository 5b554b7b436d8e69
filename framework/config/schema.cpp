#include "rhea/framework/config/schema.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

namespace rhea {
namespace {

using Kind = Value::Kind;

/// A section that is set in part inherits its other keys.
void fill_in(Value& given, const Value& inherited) {
  for (const Value& item : inherited.items) {
    if (Value* own = given.find(item.key); own == nullptr) {
      given.items.emplace_back(item).is_template = true;
    } else if (own->kind == Kind::kMap && item.kind == Kind::kMap) {
      fill_in(*own, item);
    }
  }
}

/// A real number that happens to be whole is written 1.0, so that it keeps its type for other readers.
Value with_points(Value value) {
  if (value.kind == Kind::kScalar && value.text.find_first_of(".en") == std::string::npos) value.text += ".0";
  for (Value& item : value.items) item = with_points(std::move(item));
  return value;
}

template <class T>
struct Traits {
  static constexpr bool kIsReal = std::is_floating_point_v<T>;
  static std::string name() {
    if constexpr (std::is_same_v<T, bool>) return "true or false";
    if constexpr (std::is_same_v<T, std::string>) return "text";
    if constexpr (std::is_same_v<T, float>) return "a number in fp32's range";
    return std::is_integral_v<T> ? "an integer" : "a number";
  }
  static void numbers(const T& value, std::vector<double>& out) {
    if constexpr (std::is_arithmetic_v<T>) out.push_back(static_cast<double>(value));
  }
};

template <class T>
struct Traits<std::optional<T>> {
  static constexpr bool kIsReal = Traits<T>::kIsReal;
  static std::string name() { return Traits<T>::name() + " or null"; }
  static void numbers(const std::optional<T>& value, std::vector<double>& out) {
    if (value) Traits<T>::numbers(*value, out);
  }
};

template <class T>
struct Traits<std::vector<T>> {
  static constexpr bool kIsReal = Traits<T>::kIsReal;
  static std::string name() { return Traits<T>::name() + " or a list"; }
  static void numbers(const std::vector<T>& values, std::vector<double>& out) {
    for (const T& value : values) Traits<T>::numbers(value, out);
  }
};

std::string shown(const Value& value) {
  if (value.kind == Kind::kScalar) return quote(value.text);
  if (value.kind == Kind::kNull) return "empty";
  return value.kind == Kind::kList ? "a list" : "a section";
}

std::string shown(double number) {
  constexpr double kLargestPlain = 1e15;
  const bool whole = std::abs(number) < kLargestPlain && number == static_cast<double>(static_cast<int64_t>(number));
  return whole ? std::to_string(static_cast<int64_t>(number)) : str(number);
}

}  // namespace

Schema::Field& Schema::Field::limit(std::string_view relation, double bound, const std::function<bool(double)>& holds) {
  const std::string condition = str(relation, " ", shown(bound));
  std::string& range = schema_->docs_.back().range;
  range += (range.empty() ? "" : ", ") + condition;
  for (const double number : numbers_) {
    if (holds(number)) continue;
    throw schema_->complaint(schema_->resolved_.items.back().key,
                             str("must be ", condition, ", but is ", shown(number), is_rounded_ ? " in fp32" : ""));
  }
  return *this;
}

Schema::Field& Schema::Field::in_fp32() {
  for (double& number : numbers_) {
    const auto rounded = static_cast<float>(number);
    if (number != 0 && !std::isnormal(rounded)) {
      throw schema_->complaint(schema_->resolved_.items.back().key,
                               str("is ", number, ", but is used in fp32, which holds 1.2e-38 to 3.4e38"));
    }
    is_rounded_ = is_rounded_ || (rounded != number && rounded == std::round(rounded));
    number = rounded;
  }
  return *this;
}

Schema::Field& Schema::Field::at_least(double low) {
  return limit("at least", low, [=](double x) { return x >= low; });
}
Schema::Field& Schema::Field::above(double low) {
  return limit("above", low, [=](double x) { return x > low; });
}
Schema::Field& Schema::Field::at_most(double high) {
  return limit("at most", high, [=](double x) { return x <= high; });
}
Schema::Field& Schema::Field::below(double high) {
  return limit("below", high, [=](double x) { return x < high; });
}

Schema::Schema(Value given, std::string path) : given_(std::move(given)), path_(std::move(path)) {
  if (given_.kind != Kind::kMap && (given_.kind != Kind::kNull || given_.is_override)) {
    throw OptionError(
        str(given_.origin, ": ", path_, " must be a section of \"key: value\" lines, but is ", shown(given_)), path_,
        false);
  }
}

Schema Schema::read(const Value& map, const Describe& describe, std::string path, std::filesystem::path folder) {
  Schema schema(map, std::move(path));
  schema.folder_ = std::move(folder);
  describe(schema);
  schema.finish();
  return schema;
}

template <class T>
Schema::Field Schema::field(std::string_view name, T& value, std::string_view help) {
  docs_.push_back({.key = path_of(name),
                   .type = Traits<T>::name(),
                   .default_value = to_yaml(detail::to_value(value)),
                   .help = std::string(help)});
  const Value* given = given_.find(name);
  if constexpr (std::is_floating_point_v<T>) {
    if (given != nullptr && ramp_step_ && Ramp::is_meant_by(*given)) {
      Ramp& ramp = ramps_.emplace_back(RampedOption{std::string(name)}).ramp;
      Field points = record_ramp(name, ramp);
      value = static_cast<T>(ramp.at(ramp_step_.value_or(1)));
      return points;
    }
  }
  if (given != nullptr && !detail::convert(*given, value)) {
    throw complaint(name, Ramp::is_meant_by(*given) ? str("cannot follow a ramp. It must be ", Traits<T>::name(), ".",
                                                          name == "lr" || name == "weight_decay"
                                                              ? " The section lr_scheduler changes it during a run."
                                                              : "")
                                                    : str("must be ", Traits<T>::name(), ", but is ", shown(*given)));
  }
  record(name, Traits<T>::kIsReal ? with_points(detail::to_value(value)) : detail::to_value(value));
  std::vector<double> numbers;
  Traits<T>::numbers(value, numbers);
  return {*this, std::move(numbers)};
}

template Schema::Field Schema::field(std::string_view, bool&, std::string_view);
template Schema::Field Schema::field(std::string_view, int&, std::string_view);
template Schema::Field Schema::field(std::string_view, int64_t&, std::string_view);
template Schema::Field Schema::field(std::string_view, float&, std::string_view);
template Schema::Field Schema::field(std::string_view, double&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::string&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::optional<int64_t>&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::optional<double>&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::optional<std::string>&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::vector<int64_t>&, std::string_view);
template Schema::Field Schema::field(std::string_view, std::vector<double>&, std::string_view);
template Schema::Field Schema::field(std::string_view, Strings&, std::string_view);

Schema::Field Schema::field(std::string_view name, Tunable& value, std::string_view help) {
  const size_t before = ramps_.size();
  double number = 0;
  detail::convert(detail::to_value(value.initial), number);  // The default with its own digits, and not a float's.
  Field declared = field(name, number, help).in_fp32();
  value.initial = static_cast<float>(number);
  docs_.back().type = "a number or a ramp";
  value.ramp = ramps_.size() > before ? static_cast<int>(before) : -1;
  if (value.ramp >= 0) ramps_.back().is_tunable = true;
  return declared;
}

Schema::Field Schema::field(std::string_view name, std::optional<Tunable>& value, std::string_view help) {
  const Value* given = given_.find(name);
  std::optional<double> none;
  value.reset();
  Field declared =
      given == nullptr || detail::is_unset(*given) ? field(name, none, help) : field(name, value.emplace(), help);
  docs_.back().type = "a number, a ramp or null";
  docs_.back().default_value = to_yaml({});
  return declared;
}

Schema::Field Schema::field(std::string_view name, Ramp& value, std::string_view help) {
  docs_.push_back(
      {.key = path_of(name), .type = "a list of [step, value]", .default_value = "[]", .help = std::string(help)});
  return record_ramp(name, value);
}

/// The limits that follow hold for every point, and so for all values between them.
Schema::Field Schema::record_ramp(std::string_view name, Ramp& ramp) {
  if (const Value* given = given_.find(name)) {
    const std::optional<Ramp> parsed = Ramp::parse(*given);
    if (!parsed) throw complaint(name, "must be written [[step, value], ...], with whole and rising steps");
    ramp = *parsed;
  }
  record(name, ramp.to_value());
  std::vector<double> numbers(ramp.points.size());
  std::ranges::transform(ramp.points, numbers.begin(), &Ramp::Point::value);
  return {*this, std::move(numbers)};
}

std::vector<Schema::RampedOption> Schema::with_ramps(int64_t step, const Describe& describe) {
  ramp_step_ = step;
  describe(*this);
  ramp_step_.reset();
  return std::exchange(ramps_, {});
}

std::string Schema::absolute(std::string path) const {
  constexpr std::string_view kMarker = "$CONFIG_DIR";
  if (path.starts_with(kMarker)) path = folder_.string() + path.substr(kMarker.size());
  if (const char* home = std::getenv("HOME"); home != nullptr && path.starts_with("~/")) path = home + path.substr(1);
  std::error_code ignored;  // Opening the file will report what is wrong with it.
  const std::filesystem::path full = weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
  return full.empty() ? path : full.string();
}

void Schema::path(std::string_view name, std::string& value, std::string_view help) {
  field(name, value, help);
  if (!value.empty()) restate(name, value = absolute(value));
}

void Schema::path(std::string_view name, Strings& values, std::string_view help) {
  field(name, values, help);
  for (std::string& value : values) value = absolute(value);
  resolved_.items.back().items = detail::to_value(values).items;
}

std::string Schema::match(std::string_view name, std::string_view word, const Strings& names) const {
  for (const std::string& candidate : names) {
    if (lowercase(candidate) == lowercase(word)) return candidate;
  }
  throw complaint(name,
                  str("cannot be ", quote(word), ".", suggestion(word, names), "\n  It accepts: ", join(names), "."));
}

void Schema::choice(std::string_view name, std::string& value, const Strings& names, std::string_view help) {
  docs_.push_back({.key = path_of(name), .type = join(names), .default_value = value, .help = std::string(help)});
  if (const Value* given = given_.find(name)) {
    value = given->text;
    if (given->is_template) docs_.back().default_value = value;
  }
  value = match(name, value, names);
  // Bare, a word such as `off` or `2` would be another type to other readers. Only a toggle means that.
  Value word{.kind = Kind::kScalar, .text = value};
  bool flag = false;
  double number = 0;
  word.is_text = value != "true" && value != "false" && (detail::convert(word, flag) || detail::convert(word, number));
  record(name, std::move(word));
}

void Schema::choices(std::string_view name, Strings& values, const Strings& names, std::string_view help) {
  Strings written = values;
  field(name, written, help);
  docs_.back().type = "any of " + join(names);
  values.clear();
  for (const std::string& words : written) {
    for (const std::string& word : split(words, ',')) values.push_back(match(name, word, names));
  }
  resolved_.items.back().items = detail::to_value(values).items;
}

void Schema::toggle(std::string_view name, Toggle& value, std::string_view help) {
  bool flag = false;
  if (Value* given = given_.find(name); given != nullptr && detail::convert(*given, flag))
    given->text = flag ? "true" : "false";
  choice(name, value, {{"auto", Toggle::kAuto}, {"true", Toggle::kOn}, {"false", Toggle::kOff}}, help);
}

void Schema::section(std::string_view name, const Describe& describe) {
  const Value* given = given_.find(name);
  const Schema inner = read(given != nullptr ? *given : Value{}, describe, path_of(name), folder_);
  docs_.insert(docs_.end(), inner.docs_.begin(), inner.docs_.end());
  record(name, inner.resolved_);
}

Value Schema::changes(std::string_view name, std::string_view help) {
  docs_.push_back({.key = path_of(name), .type = "a section", .default_value = "{}", .help = std::string(help)});
  const Value* given = given_.find(name);
  Value written = Schema(given != nullptr ? *given : Value{}, path_of(name)).given_;
  written.kind = Kind::kMap;
  record(name, written);
  return written;
}

void Schema::list(std::string_view name, std::string_view help, const Describe& describe) {
  docs_.push_back(
      {.key = path_of(name), .type = "a list of sections", .default_value = "[]", .help = std::string(help)});
  Value list{.kind = Kind::kList};
  if (const Value* given = given_.find(name)) {
    for (const Value& item : detail::items_of(*given)) {
      list.items.push_back(read(item, describe, str(path_of(name), "[", list.items.size(), "]"), folder_).resolved_);
    }
  }
  record(name, std::move(list));
}

bool Schema::has_sections(std::string_view name) const {
  const Value* given = given_.find(name);
  return given != nullptr && std::ranges::count(detail::items_of(*given), Kind::kMap, &Value::kind) > 0;
}

void Schema::inherit(const Value& map) { fill_in(given_, map); }

void Schema::restate(std::string_view name, std::string text) {
  if (Value* value = resolved_.find(name)) value->text = std::move(text);
}

bool Schema::is_set(std::string_view name) const {
  const Value* given = given_.find(name);
  return given != nullptr && !given->is_template;
}

std::string Schema::path_of(std::string_view name) const { return str(path_, path_.empty() ? "" : ".", name); }

OptionError Schema::complaint(std::string_view name, std::string_view reason, bool may_follow_from_others) const {
  const Value* given = given_.find(name);
  const std::string& where = given != nullptr ? given->origin : given_.origin;
  return {str(where, where.empty() ? "" : ": ", path_of(name), " ", reason), path_of(name), may_follow_from_others};
}

void Schema::record(std::string_view name, Value value) {
  if (resolved_.find(name) != nullptr) throw Error("the option ", path_of(name), " is declared twice");
  value.key = name;
  resolved_.items.push_back(std::move(value));
}

void Schema::finish() const {
  for (const Value& item : given_.items) {
    if (item.is_template || resolved_.find(item.key) != nullptr) continue;
    Strings known;
    for (const Value& option : resolved_.items) known.push_back(option.key);
    std::string hint = suggestion(item.key, known);
    for (const OptionDoc& doc : docs_) {  // A key of a section, written outside it.
      if (doc.key == path_of(item.key) || doc.key.ends_with("." + item.key)) {
        hint = str(" It belongs, indented, in the section ", quote(doc.key.substr(0, doc.key.rfind('.'))), ".");
        break;
      }
    }
    const Value* name = resolved_.find("name");
    throw OptionError(str(item.origin, ": unknown key ", quote(path_of(item.key)), ".", hint, "\n  ",
                          name != nullptr ? str("With name: ", name->text, ", ") : "",
                          path_.empty() ? "A config" : path_, " accepts: ", join(known), "."),
                      path_of(item.key), false);
  }
  if (failure_) throw OptionError(*failure_);
}

}  // namespace rhea
