-- Ends the stale window of the value written at ARGV[1] when its lease lapses, in ARGV[2] milliseconds.
local e = open(KEYS[1])
if e and e.timed and e.written_at == tonumber(ARGV[1]) and now() >= e.expire_at then
  redis.call('pexpire', KEYS[1], ARGV[2], 'lt')
end
