// A component declares each option once, in `void describe(Schema&)`. A declaration reads the user's value at once, so
// later ones may depend on it. Errors, the resolved config, --help and the reference page all come from it.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <type_traits>

#include "rhea/framework/config/all_errors.h"
#include "rhea/framework/config/ramp.h"

namespace rhea {

struct OptionDoc {
  std::string key, type, default_value, range, help;
};

enum class Toggle : uint8_t { kAuto, kOn, kOff };

class Schema {
 public:
  /// Narrows the range of the number just declared.
  class Field {
   public:
    /// For a number that kernels get as a float. It must fit one, and the limits that follow hold for the rounded
    /// value.
    Field& in_fp32();

    Field& at_least(double low);
    Field& above(double low);
    Field& at_most(double high);
    Field& below(double high);
    Field& between(double low, double high) { return at_least(low).at_most(high); }
    Field& in_half_open(double low, double high) { return at_least(low).below(high); }

   private:
    friend class Schema;
    Field(Schema& schema, std::vector<double> numbers) : schema_(&schema), numbers_(std::move(numbers)) {}
    Field& limit(std::string_view relation, double bound, const std::function<bool(double)>& holds);

    Schema* schema_;
    std::vector<double> numbers_;
    bool is_rounded_ = false;  // To a whole number, which the user did not write.
  };

  template <class T>
  using Choices = std::vector<std::pair<std::string, T>>;
  using Describe = std::function<void(Schema&)>;

  /// Runs `describe` on a map of values, and then refuses any key that it did not declare.
  /// `folder` is what $CONFIG_DIR stands for.
  static Schema read(const Value& map, const Describe& describe, std::string path = "",
                     std::filesystem::path folder = ".");

  /// Takes from a resolved map the keys that `Options` declares, and ignores the others.
  template <class Options>
  static Options read_known(const Value& map) {
    Options options;
    read({}, [&](Schema& s) {
      s.inherit(map);
      options.describe(s);
    });
    return options;
  }

  /// T is bool, int, int64_t, float, double or std::string; an optional int64_t, double or std::string; or a vector of
  /// int64_t, double or std::string. `value` holds the default.
  template <class T>
  Field field(std::string_view name, T& value, std::string_view help);

  Field field(std::string_view name, Tunable& value, std::string_view help);
  Field field(std::string_view name, std::optional<Tunable>& value, std::string_view help);  ///< By default null.

  /// An option that is always a list of [step, value], which may be empty.
  Field field(std::string_view name, Ramp& value, std::string_view help);

  /// A number that the user has written as a ramp.
  struct RampedOption {
    std::string name;
    Ramp ramp;
    bool is_tunable = false;
  };

  /// Within `describe`, any float, double or Tunable may be written as a ramp, and then gets its value at `step`.
  std::vector<RampedOption> with_ramps(int64_t step, const Describe& describe);

  /// Paths of inputs. They are made absolute, since the resolved config lies in another folder and may be run from
  /// anywhere. A leading $CONFIG_DIR or ~ is expanded.
  void path(std::string_view name, std::string& value, std::string_view help);
  void path(std::string_view name, Strings& values, std::string_view help);

  /// One of `names`, in any letter case.
  void choice(std::string_view name, std::string& value, const Strings& names, std::string_view help);

  /// Any number of `names`.
  void choices(std::string_view name, Strings& values, const Strings& names, std::string_view help);

  template <class T>
  void choice(std::string_view name, T& value, const std::type_identity_t<Choices<T>>& options, std::string_view help) {
    Strings names;
    std::string chosen;
    for (const auto& [word, option] : options) {
      names.push_back(word);
      if (option == value && chosen.empty()) chosen = word;
    }
    choice(name, chosen, names, help);
    for (const auto& [word, option] : options) {
      if (word == chosen) value = option;
    }
  }

  /// auto, true or false.
  void toggle(std::string_view name, Toggle& value, std::string_view help);

  void section(std::string_view name, const Describe& describe);

  template <class Options>
    requires requires(Options& options, Schema& schema) { options.describe(schema); }
  void section(std::string_view name, Options& options) {
    section(name, [&](Schema& schema) { options.describe(schema); });
  }

  /// A section of changes to another one. It is kept as the user wrote it, for the caller to read.
  Value changes(std::string_view name, std::string_view help);

  /// A list of maps: `describe` runs once for each.
  void list(std::string_view name, std::string_view help, const Describe& describe);

  /// Whether the user wrote a list of maps, for an option that has a simpler form as well.
  bool has_sections(std::string_view name) const;

  /// Refuses the option `name` unless the condition holds. Unknown keys are reported first, as the likelier cause.
  template <class... Words>
  void require(bool holds, std::string_view name, const Words&... reason) {
    if (!holds && !failure_) failure_ = complaint(name, str(reason...), /*may_follow_from_others=*/true);
  }

  /// Takes, for keys that the user has not set here, the values in `map`. Those that are never declared are ignored.
  void inherit(const Value& map);

  /// Changes what the resolved config says of a declared option, for one that is shorthand for another.
  void restate(std::string_view name, std::string text);

  /// By the user, in this section.
  bool is_set(std::string_view name) const;

  const std::string& origin() const { return given_.origin; }
  const Value& resolved() const { return resolved_; }
  const std::vector<OptionDoc>& docs() const { return docs_; }

 private:
  Schema(Value given, std::string path);
  std::string absolute(std::string path) const;
  std::string path_of(std::string_view name) const;
  OptionError complaint(std::string_view name, std::string_view reason, bool may_follow_from_others = false) const;
  std::string match(std::string_view name, std::string_view word, const Strings& names) const;
  void record(std::string_view name, Value value);
  Field record_ramp(std::string_view name, Ramp& ramp);
  void finish() const;

  Value given_, resolved_{.kind = Value::Kind::kMap};
  std::string path_;
  std::filesystem::path folder_;
  std::vector<OptionDoc> docs_;
  std::optional<OptionError> failure_;
  std::optional<int64_t> ramp_step_;  // Set within with_ramps().
  std::vector<RampedOption> ramps_;
};

}  // namespace rhea
