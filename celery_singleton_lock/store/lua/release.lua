-- Frees a holder's seats and its ticket, and wakes who is next.
--   KEYS  record and line of each lock
--   args  holder, bid
--include records lines locks

write_even_if_full()
release(open_locks(#holder.limits), args.bid)
save_all()
return ''
