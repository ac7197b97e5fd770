-- Frees a holder's permits and its ticket, and wakes who is next.
--   KEYS  record and line of each lock, and of its task (see open_task)
--   args  holder, bid
--include records lines locks

write_even_if_full()
release(open_own_locks(), args.bid)
save_all()
return ''
