#include "rhea/framework/train/callbacks/tensorboard.h"

#include <chrono>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/crc32c.h"

namespace rhea {
namespace {

/// The few protobuf fields that events need.
namespace proto {

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value /= 128) bytes += static_cast<char>(128 + value % 128);
  return bytes + static_cast<char>(value);
}

std::string key(int field, int wire_type) { return varint(8 * field + wire_type); }
std::string integer(int field, int64_t value) { return key(field, 0) + varint(value); }
std::string real(int field, double value) { return key(field, 1) + to_bytes(value); }
std::string nested(int field, const std::string& bytes) { return key(field, 2) + varint(bytes.size()) + bytes; }
std::string real(int field, float value) { return key(field, 5) + to_bytes(value); }

}  // namespace proto

enum EventField : uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };

std::string with_check(const std::string& bytes) {
  return bytes + to_bytes(std::rotr(crc32c(bytes), 15) + 0xA282EAD8U);
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

/// Readers take the files in the order of their names.
File create_event_file(const fs::path& folder) {
  fs::create_directories(folder);
  return File::create(folder / str("events.out.tfevents.", fixed(now(), 6), ".rhea"));
}

}  // namespace

TensorBoardWriter::TensorBoardWriter(const fs::path& folder, int64_t first_step, int ranks, double flops_per_token)
    : file_(create_event_file(folder)), ranks_(ranks), flops_per_token_(flops_per_token) {
  constexpr int kStart = 1;
  write_event(0, proto::nested(kFileVersion, "brain.Event:2"));
  write_event(first_step, proto::nested(kSessionLog, proto::integer(1, kStart)));
}

void TensorBoardWriter::on_metrics(const StepMetrics& m) {
  const double tokens_per_device = m.tokens_per_s / ranks_;
  std::vector<std::pair<std::string, double>> scalars{{"loss_metrics/global_avg_loss", m.loss},
                                                      {"grad_norm", m.grad_norm},
                                                      {"lr", m.lr},
                                                      {"n_tokens_seen", m.tokens},
                                                      {"throughput(tps)", tokens_per_device},
                                                      {"tflops", tokens_per_device * flops_per_token_ / 1e12},
                                                      {"time_metrics/end_to_end(s)", m.step_ms / 1000},
                                                      {"memory/max_active(GiB)", m.peak_gib},
                                                      {"memory/max_reserved(GiB)", m.reserved_gib},
                                                      {"grad_scaler/scale", m.loss_scale},
                                                      {"grad_scaler/skipped", m.skipped}};
  if (!std::isnan(m.mfu)) scalars.emplace_back("mfu(%)", 100 * m.mfu);
  if (!m.expert_load.empty()) {
    scalars.emplace_back("moe/expert_imbalance", m.expert_imbalance);
    scalars.emplace_back("moe/dropped_choices", m.dropped_choices);
  }
  for (const auto& [key, value] : m.from_model) scalars.emplace_back(key, value);
  for (const auto& [key, value] : m.extra)
    scalars.emplace_back(key == "val_loss" ? "validation_metrics/loss" : key, value);
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += proto::nested(1, proto::nested(1, tag) + proto::real(2, static_cast<float>(value)));
  write_event(m.step, proto::nested(kSummary, summary));
}

void TensorBoardWriter::write_event(int64_t step, const std::string& content) const {
  const std::string event = proto::real(kWallTime, now()) + proto::integer(kStep, step) + content;
  file_.write(with_check(to_bytes<uint64_t>(event.size())) + with_check(event));
}

}  // namespace rhea
