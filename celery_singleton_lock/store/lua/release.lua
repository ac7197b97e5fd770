-- Frees a holder's permits, removes its tickets, and wakes who is next. It ends no run, so it serves holders that
-- have no message: hold() and direct calls, when they end or stop waiting, or when their process has died.
-- Store.finish also falls back on it if a damaged key makes finish.lua fail, and the pool uses it for a delivery
-- whose outcome keep_outcome.lua has refused, as another delivery ends that run.
--   KEYS  the record and line of each lock; then those of the holder's task, if it has one
--   args  holder; request: its waiter, which is part of its tickets
--include records lines locks

write_even_if_full()
release(open_holder_locks(), args.request)
advance_lines_and_save()
return ''
