#include "core/settings.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdlib>
#include <mutex>

#include "core/error.hpp"
#include "core/process.hpp"

namespace oakum {
namespace {

constexpr const char* kNames[] = {"pool",        "limit", "reserve", "spill", "page_size", "large_round_size",
                                  "round_cutoff"};
constexpr std::size_t kLargestStep = 16 * kGiB;

using Texts = std::map<std::string, std::string>;
using TextsByDevice = std::map<int, Texts>;  // OAKUM_ALL_DEVICES holds those of every device not listed.

TextsByDevice& configured() {
  static auto* texts = new TextsByDevice{{OAKUM_ALL_DEVICES, {}}};
  return *texts;
}

const Texts& texts_of(const TextsByDevice& texts, int device) {
  return texts.at(texts.contains(device) ? device : OAKUM_ALL_DEVICES);
}

PoolKind parse_pool(const std::string& label, const std::string& text) {
  const std::string word = tidied(text);
  if (word == "paged") return PoolKind::kPaged;
  if (word == "naive") return PoolKind::kNaive;
  if (word == "round") return PoolKind::kRound;
  if (word == "none" || word == "unpooled") return PoolKind::kNone;
  refuse(label, " must be \"paged\", \"naive\", \"round\" or \"none\", not ", in_quotes(text), ".");
}

// MXNet counts its reserve in percent, and people count limits in gigabytes. Nobody means 5 bytes.
Amount parse_share(const std::string& label, const std::string& text) {
  const Amount amount = parse_amount(label, text);
  if (amount.bytes > 0 && amount.bytes <= 100) {
    refuse(label, " is ", amount.bytes, " bytes, which cannot be meant. Write \"", amount.bytes, "%\" or \"",
           amount.bytes, "GiB\".");
  }
  return amount;
}

std::size_t parse_step(const std::string& label, const std::string& text, std::size_t least) {
  const std::size_t size = parse_size(label, text);
  if (size < least || size > kLargestStep) {
    refuse(label, " must be from ", format_size(least), " to ", format_size(kLargestStep), ", not ",
           in_quotes(text), ".");
  }
  return size;
}

int parse_cutoff(const std::string& label, const std::string& text) {
  const std::string word = tidied(text);
  int cutoff = 0;
  const char* const end = word.data() + word.size();
  if (std::from_chars(word.data(), end, cutoff).ptr != end || cutoff < 20 || cutoff > 34) {
    refuse(label, " is a power of two's exponent, from 20 to 34, not ", in_quotes(text), ".");
  }
  return cutoff;
}

void apply(Settings& settings, const std::string& name, const std::string& label, const std::string& text) {
  if (name == "pool") {
    settings.pool = parse_pool(label, text);
  } else if (name == "limit") {
    const std::string word = tidied(text);
    if (word != "none" && word != "unlimited") settings.limit = parse_share(label, text);
  } else if (name == "reserve") {
    settings.reserve = parse_share(label, text);
  } else if (name == "spill") {
    settings.spill = parse_share(label, text);
  } else if (name == "page_size") {
    settings.page_size = parse_step(label, text, 32);
  } else if (name == "large_round_size") {
    settings.large_round_size = parse_step(label, text, 1);
  } else {
    settings.round_cutoff = parse_cutoff(label, text);
  }
}

Settings parse(const Texts& texts) {
  Settings settings;
  for (const std::string name : kNames) {
    std::string variable = join("OAKUM_", name);
    for (char& letter : variable) letter = letter >= 'a' ? letter - ('a' - 'A') : letter;
    if (const auto given = texts.find(name); given != texts.end()) {
      apply(settings, name, name, given->second);
    } else if (const char* value = std::getenv(variable.c_str()); value && !tidied(value).empty()) {
      apply(settings, name, variable, value);
    }
  }
  if (settings.pool == PoolKind::kRound) {
    if (!std::has_single_bit(settings.page_size)) {
      refuse("page_size must be a power of two for the \"round\" pool, not ", settings.page_size, ".");
    }
    if (settings.page_size > std::size_t{1} << settings.round_cutoff) {
      refuse("round_cutoff is ", settings.round_cutoff, ", and must be at least ",
             std::countr_zero(settings.page_size), " for a page_size of ", format_size(settings.page_size),
             ".");
    }
  }
  return settings;
}

}  // namespace

void change_settings(int device, const SettingChanges& changes,
                     const std::function<void(int device, const Settings&)>& check) {
  const std::lock_guard lock(registry_mutex());
  TextsByDevice next = configured();
  next.try_emplace(device, next[OAKUM_ALL_DEVICES]);
  for (auto& [index, texts] : next) {
    if (device != OAKUM_ALL_DEVICES && index != device) continue;
    for (const auto& [typed, value] : changes) {
      const std::string name = tidied(typed);
      if (std::ranges::find(kNames, name) == std::end(kNames)) {
        refuse(
            "Unknown setting ", in_quotes(typed),
            ". The settings are pool, limit, reserve, spill, page_size, large_round_size and round_cutoff.");
      }
      texts.erase(name);
      if (value) texts[name] = *value;
    }
    parse(texts);
  }
  for (int index = OAKUM_CPU; index < kMaxGpus; ++index) {
    if (device == OAKUM_ALL_DEVICES || index == device) check(index, parse(texts_of(next, index)));
  }
  configured() = std::move(next);
}

Settings settings_of(int device) {
  const std::lock_guard lock(registry_mutex());
  return parse(texts_of(configured(), device));
}

}  // namespace oakum
