// The thread that notices quiet, answers neighbours, and takes the process off the card.
#pragma once

namespace oakum {

// Once the process has a context or a pool on the GPU. The first call starts the thread.
void join_neighbours(int gpu);
// After a change of `idle`.
void nudge_watcher();
// By Python, once it has emptied its frameworks' caches for a "trim" event.
void note_trimmed();

}  // namespace oakum
