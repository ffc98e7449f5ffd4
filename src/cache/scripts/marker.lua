-- Keeps the marker ARGV[1] from living longer than ARGV[2] milliseconds.
local key, marker, longest = KEYS[1], ARGV[1], tonumber(ARGV[2])
if redis.call('type', key).ok ~= 'string' then return end
local e = open(key)
local length = e and e.length or redis.call('strlen', key)
if length ~= #marker or (e and contents(key) or redis.call('get', key)) ~= marker then return end
local ttl = redis.call('pttl', key)
if ttl < 0 or ttl > longest then redis.call('pexpire', key, longest) end
