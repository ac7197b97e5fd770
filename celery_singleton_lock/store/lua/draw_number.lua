-- Tells a caller the server's time, in microseconds, as a number that is above that of every earlier cancel.
-- apply_async runs this under "wait" for a call with a countdown, for which no other script runs.
--   reply  number

return cjson.encode({number = next_number()})
