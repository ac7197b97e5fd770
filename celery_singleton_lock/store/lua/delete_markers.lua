-- Deletes the markers that finish.lua left for messages that are over. A worker's main process runs this in
-- batches, once the broker has confirmed their acks, and so will not deliver them again. That process leaves out
-- any message that may have a copy (see MarkerCleanup.acknowledge), whose marker then expires by itself.
--   KEYS  the messages' markers
--include markers

write_even_if_full()
for key in next_key do
  local marker = read_marker(key)
  -- With `copied` (a copy may still come) or `pending` (the message is not over), another delivery may still need the
  -- marker, so it is left to expire. With `only_token` there is no other delivery. Such a marker is still pending if
  -- its message waited under lock_wait and then joined a run, for which no finish.lua runs.
  if marker and (marker.only_token or not (marker.copied or marker.pending)) then redis.call('DEL', key) end
end
return ''
