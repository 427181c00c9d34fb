#include "cudnn/tuning_cache.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

namespace jaxdnn::cudnn {
namespace {

namespace fs = std::filesystem;

// A file is three lines: this header, the key, and the numbers of the Tuning.
constexpr char kHeader[] = "jaxdnn tuning 1";

fs::path FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<fs::path> PathOf(const std::string& key) {
  fs::path folder = FromEnvironment("JAXDNN_CACHE_DIR");
  if (folder.empty()) {
    const fs::path caches = FromEnvironment("XDG_CACHE_HOME"), home = FromEnvironment("HOME");
    if (caches.empty() && home.empty()) return std::nullopt;
    folder = (caches.empty() ? home / ".cache" : caches) / "jaxdnn";
  }
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, since std::hash may differ between builds.
  for (unsigned char byte : key) hash = (hash ^ byte) * 0x100000001b3;
  return folder / "tuning-1" / std::to_string(hash);
}

}  // namespace

std::optional<Tuning> LoadTuning(const std::string& key) {
  const auto path = PathOf(key);
  std::error_code error;
  if (!path || !fs::is_regular_file(*path, error) || fs::file_size(*path, error) > 1 << 16) {
    return std::nullopt;
  }
  std::ifstream file(*path);
  std::string header, stored_key;
  Tuning tuning;
  PlanId& id = tuning.id;
  std::getline(std::getline(file, header), stored_key);
  file >> id.variant >> id.heuristic >> id.rank >> id.engine;
  if (!file || header != kHeader || stored_key != key) return std::nullopt;
  if (!(file >> tuning.microseconds >> tuning.workspace_bytes)) return Tuning{id};
  return tuning;
}

void SaveTuning(const std::string& key, const Tuning& tuning) {
  const auto path = PathOf(key);
  if (!path) return;
  const PlanId& id = tuning.id;
  std::error_code error;
  fs::create_directories(path->parent_path(), error);
  // Readers see the old file or the new one, never half of one.
  const fs::path draft = path->string() + "." + std::to_string(std::random_device()());
  std::ofstream file(draft);
  file << kHeader << "\n"
       << key << "\n"
       << id.variant << " " << id.heuristic << " " << id.rank << " " << id.engine << " "
       << tuning.microseconds << " " << tuning.workspace_bytes << "\n";
  file.close();
  if (file) fs::rename(draft, *path, error);
  if (!file || error) fs::remove(draft, error);
}

}  // namespace jaxdnn::cudnn
