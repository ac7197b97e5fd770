-- Ends the worker's open BRPOP, by a push to its interrupt list KEYS[6]. The list expires after
-- ARGV[2] seconds. The item is JSON because kombu decodes it, before `Brpop` discards it.
-- A repeat of this write only ends one more BRPOP early.
redis.call('RPUSH', KEYS[6], '{}')
redis.call('EXPIRE', KEYS[6], ARGV[2])
