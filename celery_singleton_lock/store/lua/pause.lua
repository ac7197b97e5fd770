-- An operator pauses a lock or a task, or lets it go on. A pause is a permit that leaves room for nobody.
--   KEYS   the record and its line
--   args   lasts; without it, the pause ends. A pause that would last longer is left as it is.
--   reply  whether there was a pause, and whether that one was kept
--include records lines

local record = open_locks(1)[1]
local state, was_paused = record.state, is_paused(record)
if args.lasts and was_paused and permit_of(record, PAUSE).ends > now + args.lasts then
  return cjson.encode({was_paused = true, kept = true})
end
write_even_if_full()
put(record, PAUSE, false)
if state.taken then -- The record must not last as long as the pause would have.
  state.longest = now
  for _, permit in pairs(all_permits(record)) do state.longest = math.max(state.longest, permit and permit.ends or 0) end
end
if args.lasts then
  local ends = now + args.lasts
  put(record, PAUSE, {limit = 0, since = now, ends = ends, doubt = ends, fence = '0', worker = 'a pause', pid = 0})
end
save_all()
return cjson.encode({was_paused = was_paused, kept = false})
