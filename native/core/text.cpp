#include "core/text.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <iomanip>

#include "core/error.hpp"

namespace oakum {
namespace {

constexpr std::string_view kPrefixes = "kmgtp";
constexpr std::string_view kSpaces = " \t\r\n";

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::optional<int> unit_shift(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 0;
  const std::size_t prefix = kPrefixes.find(unit[0]);
  const std::string_view rest = unit.substr(1);
  if (prefix == unit.npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) return {};
  return 10 * (static_cast<int>(prefix) + 1);
}

std::optional<double> unit_seconds(std::string_view unit) {
  constexpr std::pair<std::string_view, double> kSpellings[] = {{" ms msec millisecond milliseconds ", 0.001},
                                                                {" s sec secs second seconds ", 1},
                                                                {" m min mins minute minutes ", 60},
                                                                {" h hr hrs hour hours ", 3600},
                                                                {" d day days ", 86400}};
  for (const auto& [words, seconds] : kSpellings) {
    if (words.find(join(' ', unit, ' ')) != words.npos) return seconds;
  }
  return {};
}

}  // namespace

std::size_t Amount::of(std::size_t total) const {
  return percent ? static_cast<std::size_t>(static_cast<long double>(total) * *percent / 100) : bytes;
}

std::string tidied(std::string_view text) {
  std::string result(text);
  // Text pasted from a page or a spreadsheet brings no-break spaces and byte order marks.
  for (std::string_view blank : {"\u00a0", "\u202f", "\ufeff"}) {
    for (std::size_t at; (at = result.find(blank)) != result.npos;) result.replace(at, blank.size(), 1, ' ');
  }
  result.erase(result.find_last_not_of(kSpaces) + 1);
  result.erase(0, result.find_first_not_of(kSpaces));
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

std::string in_quotes(std::string_view text, std::size_t most) {
  std::string result(1, '"');
  for (const unsigned char letter : text) {
    const bool continues_a_character = (letter & 0xc0) == 0x80;
    if (result.size() > most && !continues_a_character) return result + "...\"";
    if (letter < 0x20 || letter == 0x7f) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", letter);
      result += escape;
      continue;
    }
    if (letter == '"' || letter == '\\') result += '\\';
    result += static_cast<char>(letter);
  }
  return result + '"';
}

Amount parse_amount(std::string_view name, std::string_view text) {
  std::string clean = tidied(text);
  std::erase(clean, '_');
  if (clean.starts_with('+')) clean.erase(0, 1);
  if (clean.starts_with('-')) refuse(name, " cannot be negative, and is ", in_quotes(text), ".");
  if (clean.find(',') != clean.npos) {
    refuse(name, " is ", in_quotes(text),
           ", and a comma can mark decimals or thousands. Write \"1.5GiB\" or \"1500MiB\".");
  }

  const char* const end = clean.data() + clean.size();
  double number = 0;
  const auto [rest, problem] = std::from_chars(clean.data(), end, number);
  const std::string unit = tidied({rest, end});
  const std::optional<int> shift = unit_shift(unit);
  if (problem == std::errc::invalid_argument || !std::isfinite(number) || !(shift || unit == "%")) {
    refuse(name, " must be a size such as 4096, \"512MiB\" or \"1.5G\", not ", in_quotes(text), ".");
  }
  if (unit == "%") {
    if (problem != std::errc() || number > 100)
      refuse(name, " is ", in_quotes(text), ", which is above 100%.");
    return {0, number};
  }

  const double bytes = std::ldexp(number, *shift);
  if (problem != std::errc() || bytes >= 0x1p63) {
    refuse(name, " is ", in_quotes(text), ", which is more than any machine can address.");
  }
  if (*shift == 0 && bytes != std::floor(bytes)) {
    refuse(name, " is ", in_quotes(text),
           ", which is no whole number of bytes. Add a unit, as in \"0.5GiB\" or \"50%\".");
  }
  return {static_cast<std::size_t>(bytes), {}};
}

std::size_t parse_size(std::string_view name, std::string_view text) {
  const Amount amount = parse_amount(name, text);
  if (amount.percent)
    refuse(name, " must be a size such as \"512MiB\", not the percentage ", in_quotes(text), ".");
  return amount.bytes;
}

double parse_seconds(std::string_view name, std::string_view text) {
  const std::string clean = tidied(text);
  std::string_view rest = clean;
  const auto take = [&](std::string_view letters) {
    const std::string_view taken = rest.substr(0, rest.find_first_not_of(letters));
    return rest.remove_prefix(taken.size()), taken;
  };
  double sum = 0;
  do {
    const bool is_first = rest.size() == clean.size();
    double number = 0;
    const auto [end, problem] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    const bool has_number = problem == std::errc() && (is_digit(rest[0]) || rest[0] == '.');
    rest.remove_prefix(end - rest.data());
    if (has_number && is_first && rest.empty()) return number;
    take(kSpaces);
    const std::optional<double> unit = unit_seconds(take("abcdefghijklmnopqrstuvwxyz"));
    if (!has_number || !unit)
      refuse(name, " must be a time such as 10, 500ms, 5m or 1h30m, not ", in_quotes(text), ".");
    sum += number * *unit;
    take(kSpaces);
  } while (!rest.empty());
  return sum;
}

std::string format_size(std::size_t size) {
  if (size < 1024) return join(size, " B");
  double value = static_cast<double>(size) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1023.95; ++prefix) value /= 1024;
  return join(std::fixed, std::setprecision(1), value, ' ', *prefix, "iB");
}

int parse_device(std::string_view text) {
  const std::string clean = tidied(text);
  const std::size_t type_end = std::min(clean.find_first_not_of("abcdefghijklmnopqrstuvwxyz"), clean.size());
  const std::string type = clean.substr(0, type_end);
  std::string number = tidied(clean.substr(type_end));
  if (!type.empty() && number.size() > 1 && number[0] == ':') number = tidied(number.substr(1));

  if (type == "cpu" && (number.empty() || number == "0")) return OAKUM_CPU;
  if (type == "gpu" || type == "cuda" || (type.empty() && !number.empty())) {
    if (number.empty()) return 0;
    if (number.size() <= 9 && std::ranges::all_of(number, is_digit)) return std::stoi(number);
  }
  refuse("Unknown device ", in_quotes(text), ". Write \"cpu\", \"gpu\", \"cuda:1\" or a GPU's index.");
}

std::string device_name(int device) { return device == OAKUM_CPU ? "cpu" : join("cuda:", device); }

}  // namespace oakum
