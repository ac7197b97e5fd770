-- Marks a message as over, so that deliver.lua drops its copies. A worker's main process runs this when a job ends
-- whose copies it had blocked (see block_copies.lua). It leaves the job's record to finish.lua, which the pool runs.
--   KEYS  the message's marker
--   args  marker_ttl
--include markers

write_even_if_full()
local key = next_key()
-- `minder`, the token of the delivery that has run, is kept for keep_outcome.lua, as the pool may still ask whether
-- its outcome counts. `copied` keeps delete_markers.lua from deleting the marker, which lasts for at least two weeks.
leave_marker(key, {copied = true, minder = (read_marker(key) or {}).minder, ends = now + args.marker_ttl})
return ''
