// Contexts, and each thread's stack of them.
#include "contexts.hpp"

#include "capture.hpp"
#include "memory.hpp"
#include "memory_pools.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

Context handle_of(Card* card) { return reinterpret_cast<Context>(card); }

Card& card_of(Context context) {
  for (auto* cards : {&machine().cards, &machine().created_contexts}) {
    for (Card& card : *cards) {
      if (handle_of(&card) == context) return card;
    }
  }
  misuse("%p is not a context", static_cast<void*>(context));
}

// Null stands for the current context.
Card& active_card(Context context) {
  Card* card = context != nullptr ? &card_of(context) : current_or_null();
  require(card != nullptr, kInvalidContext);
  require(card->active, kContextIsDestroyed);
  return *card;
}

void push_context(Card& card) {
  ThreadState& thread = this_thread();
  if (thread.depth == thread.contexts.size()) misuse("%zu contexts were pushed and not popped", thread.depth);
  thread.contexts[thread.depth++] = &card;
}

void create_context(Card& card) {
  require_healthy(card);
  Machine& m = machine();
  card.active = true;
  card.context_id = m.new_id();
  card.legacy = {&card, m.new_id(), true};
  ++card.contexts_made;
  m.ledger->set_context(card.slot, true);
}

// Pages from cuMemCreate belong to the process, so they stay.
void destroy_context(Card& card) {
  Machine& m = machine();
  while (!card.tails.empty()) wait_for(all_work(card));
  if (!card.active) return;
  auto is_ours = [&](const auto& item) { return item.second.card == &card; };
  destroy_streams(card);
  free_regions(card);
  for (auto& [handle, library] : m.library_handles) {
    if (library.card == &card) refund(card, library.bytes);
  }
  std::erase_if(m.library_handles, is_ours);
  std::erase_if(m.events, is_ours);
  std::erase_if(m.modules, is_ours);
  std::erase_if(m.graph_execs, is_ours);
  card.active = false;
  card.peers.clear();
  bool another = false;
  for (auto* cards : {&m.cards, &m.created_contexts}) {
    for (Card& other : *cards) {
      other.peers.erase(&card);
      another |= other.active && other.slot == card.slot;
    }
  }
  m.ledger->set_context(card.slot, another);
}

void create_own_context(Context* context, Device device) {
  require(context != nullptr);
  Card& primary = card_at(device);
  require_healthy(primary);
  Card& card = machine().created_contexts.emplace_back();
  card.index = primary.index;
  card.slot = primary.slot;
  create_context(card);
  push_context(card);
  *context = handle_of(&card);
}

Card& peer_of(const Card& card, Context context) {
  require(context != nullptr, kInvalidContext);
  Card& peer = active_card(context);
  require(peer.index != card.index, kInvalidDevice);
  return peer;
}

void release_context(Device device) {
  Card& card = card_at(device);
  require(card.references > 0, kInvalidContext);
  if (--card.references == 0) destroy_context(card);
}

// The context, for a call that covers all its streams and so cannot leave a capture whole.
Card& whole_context(Context context) {
  Card& card = active_card(context);
  require_healthy(card);
  refuse_during_any_capture(card);
  return card;
}

void synchronize_context(Context context) {
  Card& card = whole_context(context);
  wait_for(all_work(card));
  require_healthy(card);
  trim_pools(card);
}

void get_device(Device* device, Context context) {
  require(device != nullptr);
  *device = active_card(context).index;
}

}  // namespace

Card* current_or_null() {
  ThreadState& thread = this_thread();
  return thread.depth == 0 ? nullptr : thread.contexts[thread.depth - 1];
}

Card& current_card() {
  Card& card = active_card(nullptr);
  require_healthy(card);
  return card;
}

void check_not_foreign(const Card& owner, const char* what) {
  Card* current = current_or_null();
  if (current != nullptr && current->index != owner.index) {
    misuse("wrong context: %s belongs to GPU %d, but GPU %d is current", what, owner.index, current->index);
  }
}

void check_current(const Card& owner, const char* what) {
  if (current_or_null() == nullptr) {
    misuse("wrong context: %s belongs to GPU %d, but no context is current", what, owner.index);
  }
  check_not_foreign(owner, what);
}

DRIVER_FUNCTION(7000, cuDevicePrimaryCtxRetain, Context* context, Device device) {
  return call(__func__, [&] {
    require(context != nullptr);
    Card& card = card_at(device);
    if (!card.active) create_context(card);
    ++card.references;
    *context = handle_of(&card);
  });
}

DRIVER_FUNCTION(7000, cuDevicePrimaryCtxRelease, Device device) {
  return call(__func__, [&] { release_context(device); });
}

DRIVER_FUNCTION(11000, cuDevicePrimaryCtxRelease_v2, Device device) {
  return call(__func__, [&] { release_context(device); });
}

DRIVER_FUNCTION(11000, cuDevicePrimaryCtxReset_v2, Device device) {
  return call(__func__, [&] { destroy_context(card_at(device)); });
}

DRIVER_FUNCTION(7000, cuDevicePrimaryCtxGetState, Device device, unsigned* flags, int* active) {
  return call(__func__, [&] {
    require(flags != nullptr && active != nullptr);
    *active = card_at(device).active;
    *flags = 0;
  });
}

DRIVER_FUNCTION(3020, cuCtxCreate_v2, Context* context, unsigned, Device device) {
  return call(__func__, [&] { create_own_context(context, device); });
}

DRIVER_FUNCTION(11040, cuCtxCreate_v3, Context* context, void*, int, unsigned, Device device) {
  return call(__func__, [&] { create_own_context(context, device); });
}

DRIVER_FUNCTION(12050, cuCtxCreate_v4, Context* context, void*, unsigned, Device device) {
  return call(__func__, [&] { create_own_context(context, device); });
}

DRIVER_FUNCTION(4000, cuCtxDestroy_v2, Context context) {
  return call(__func__, [&] {
    require(context != nullptr);
    Card& card = active_card(context);
    require(&card != &card_at(card.index), kInvalidContext);
    destroy_context(card);
    if (current_or_null() == &card) --this_thread().depth;
  });
}

DRIVER_FUNCTION(4000, cuCtxEnablePeerAccess, Context context, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    Card& card = current_card();
    require(card.peers.insert(&peer_of(card, context)).second, kPeerAccessAlreadyEnabled);
  });
}

DRIVER_FUNCTION(4000, cuCtxDisablePeerAccess, Context context) {
  return call(__func__, [&] {
    Card& card = current_card();
    require(card.peers.erase(&peer_of(card, context)) == 1, kPeerAccessNotEnabled);
  });
}

DRIVER_FUNCTION(4000, cuCtxGetCurrent, Context* context) {
  return call(__func__, [&] {
    require(context != nullptr);
    *context = handle_of(current_or_null());
  });
}

DRIVER_FUNCTION(4000, cuCtxSetCurrent, Context context) {
  return call(__func__, [&] {
    if (this_thread().depth > 0) --this_thread().depth;
    if (context != nullptr) push_context(card_of(context));
  });
}

DRIVER_FUNCTION(4000, cuCtxPushCurrent_v2, Context context) {
  return call(__func__, [&] {
    require(context != nullptr);
    push_context(card_of(context));
  });
}

DRIVER_FUNCTION(4000, cuCtxPopCurrent_v2, Context* context) {
  return call(__func__, [&] {
    require(this_thread().depth > 0, kInvalidContext);
    give(context, handle_of(current_or_null()));
    --this_thread().depth;
  });
}

DRIVER_FUNCTION(2000, cuCtxGetDevice, Device* device) {
  return call(__func__, [&] { get_device(device, nullptr); });
}

DRIVER_FUNCTION(13000, cuCtxGetDevice_v2, Device* device, Context context) {
  return call(__func__, [&] { get_device(device, context); });
}

DRIVER_FUNCTION(12000, cuCtxGetId, Context context, unsigned long long* id) {
  return call(__func__, [&] {
    require(id != nullptr);
    *id = active_card(context).context_id;
  });
}

DRIVER_FUNCTION(2000, cuCtxSynchronize, void) {
  return call(__func__, [&] { synchronize_context(nullptr); });
}

DRIVER_FUNCTION(13000, cuCtxSynchronize_v2, Context context) {
  return call(__func__, [&] { synchronize_context(context); });
}

DRIVER_FUNCTION(12050, cuCtxRecordEvent, Context context, Event handle) {
  return call(__func__, [&] {
    require(config().driver_version >= cuCtxRecordEvent_entry.version, kNotSupported);
    Card& card = whole_context(context);
    EventState& event = find_live(machine().events, handle, "event");
    if (event.card != &card) {
      misuse("wrong context: the event belongs to GPU %d, not GPU %d", event.card->index, card.index);
    }
    event = {&card, join(card, all_work(card))};
  });
}

}  // namespace oakum::sim
